"""The manual's PyTorch script, as it stands there."""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/python.md"


def test_the_script_gives_one_model_under_every_start_method(run, build, tmp_path):
    [source] = [
        text
        for text in re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
        if "DataLoader" in text
    ]
    models = set()
    for method, ranks in [("fork", 1), ("spawn", 2), ("forkserver", 2)]:
        choice = (
            f"import multiprocessing\nmultiprocessing.set_start_method({method!r}, force=True)\n"
        )
        (tmp_path / "script.py").write_text(choice + source)
        launch = [build / "mpi_tests/bin/launch", str(ranks)]
        outcome = run([*launch, sys.executable, tmp_path / "script.py"])
        assert "DistinitWarning" not in outcome.err
        models |= set(re.findall("[0-9a-f]{32}", outcome.out))
    assert len(models) == 1
