"""Draws docs/steps.svg from the table of step times in docs/performance.md. It needs Matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[2] / "docs"
COLUMNS = {"Without overlap": "#9db4c8", "With overlap": "#1f5f99"}

section = (DOCS / "performance.md").read_text(encoding="utf-8").partition("## A step ")[2]
table = next(block for block in section.split("\n\n") if block.startswith("|"))
header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
rows = [dict(zip(header, line, strict=True)) for line in lines]

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "distinit"})
figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
for index, (column, color) in enumerate(COLUMNS.items()):
    ratios = [float(row[column].split()[0].strip("*")) for row in rows]
    places = [place + 0.4 * index - 0.2 for place in range(len(rows))]
    bars = axes.barh(places, ratios, 0.4, color=color, label=column, zorder=2)
    axes.bar_label(bars, fmt="%.2f", padding=-36, color="white" if index else "black")
axes.axvline(1, color="black", linewidth=1, label="DDP", zorder=3)
labels = [f"{row['Ranks']}, {row['Micro-batches a rank']} a rank" for row in rows]
axes.set_yticks(range(len(rows)), labels)
axes.invert_yaxis()
axes.set_xlabel("Time of a step over DDP's (lower is better)")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper right", ncols=3, frameon=False)
figure.savefig(DOCS / "steps.svg", metadata={"Date": None, "Creator": None})
