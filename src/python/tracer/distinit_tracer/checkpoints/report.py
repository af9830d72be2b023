"""Words the comparison of two checkpoints, as text or as JSON."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distinit_tracer.checkpoints.comparison import Comparison, Finding, compare
from distinit_tracer.checkpoints.errors import BadCheckpoint
from distinit_tracer.files.formats import DAMAGE

# The version of the JSON report, which is that of the reports on traces.
_FORMAT = 1
# The text lists this many differences of each kind. The JSON has all of them.
_MOST_LISTED = 20


def report_on(first: str, second: str, as_json: bool) -> dict[str, Any]:
    """The answer has the "report" and "is_identical", or else a "failure"."""
    try:
        result = compare(Path(first), Path(second))
    except BadCheckpoint as error:
        return {"failure": _printable(str(error))}
    except MemoryError:
        return {
            "failure": "there is not enough memory to compare them; free some, or raise ulimit -v"
        }
    except DAMAGE as error:
        return {
            "failure": _printable(f"cannot read the tensors of {first!r} or {second!r}: {error}")
        }
    is_identical = not any(findings for _, findings in _sections_of(result))
    summary, notes = _summary_of(result, is_identical), list(_notes_on(result, first, second))
    if as_json:
        heading = {
            "format": _FORMAT,
            "command": "diff",
            "checkpoints": [first, second],
            "verdict": "identical" if is_identical else "differs",
            "summary": summary,
            "notes": [{"kind": kind, "text": text} for kind, text in notes],
        }
        report = json.dumps(heading | dataclasses.asdict(result), indent=2)
    else:
        details = [] if is_identical else [f"A is {first}", f"B is {second}", *_listing_of(result)]
        lines = [*details, summary, *(f"Note: {text}" for _, text in notes)]
        report = "\n".join(map(_printable, lines))
    return {"report": report + "\n", "is_identical": is_identical}


def _sections_of(result: Comparison) -> list[tuple[str, list[Finding]]]:
    return [
        ("Entries of the manifest that differ", result.differing_manifest_entries),
        ("Tensors that only A has", result.tensors_only_in_a),
        ("Tensors that only B has", result.tensors_only_in_b),
        ("Tensors that differ", result.differing_tensors),
        ("Other values that differ", result.differing_values),
    ]


def _listing_of(result: Comparison) -> Iterator[str]:
    for title, findings in _sections_of(result):
        if findings:
            yield from ("", title)
            yield from (f"  {each['name']}: {each['text']}" for each in findings[:_MOST_LISTED])
        if len(findings) > _MOST_LISTED:
            yield f"  and {len(findings) - _MOST_LISTED} more"
    yield ""


def _summary_of(result: Comparison, is_identical: bool) -> str:
    tensors = _counted(result.tensors, "tensor", "tensors")
    if is_identical:
        manifest = " and the manifest" if all(result.has_manifest) else ""
        return f"The checkpoints are identical: {tensors}{manifest}."
    unmatched = len(result.tensors_only_in_a) + len(result.tensors_only_in_b)
    counts = [
        (len(result.differing_manifest_entries), "manifest entry", "manifest entries"),
        (len(result.differing_tensors), f"of {tensors}", f"of {tensors}"),
        (unmatched, "tensor that only one has", "tensors that only one has"),
        (len(result.differing_values), "other value", "other values"),
    ]
    parts = [_counted(*count) for count in counts if count[0] > 0]
    return f"The checkpoints differ in {', '.join(parts)}."


def _notes_on(result: Comparison, first: str, second: str) -> Iterator[tuple[str, str]]:
    """Yields the kind and the text of each note. A note does not change the exit status."""
    if not all(result.has_manifest):
        lacking = "B" if result.has_manifest[0] else "A"
        subject = f"{lacking} has no" if any(result.has_manifest) else "Neither checkpoint has a"
        yield "no_manifest", f"{subject} manifest, so the runs' settings were not compared."
    if Path(first).samefile(second):
        yield "same_file", "Both paths name one checkpoint, so it was compared with itself."


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


def _printable(text: str) -> str:
    """Escapes control characters, because the names in a checkpoint may come from a stranger."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
