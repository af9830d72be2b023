"""Answers one question of `distinit check`: python FOLDER QUESTION.json ANSWER.json."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distinit_tracer.compare import origin, runs
from distinit_tracer.files import comparison

_QUESTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "runs": runs.compare,
    "origin": origin.find,
    "files": comparison.compare,
}

question = json.loads(Path(sys.argv[1]).read_bytes())
answer = _QUESTIONS[question.pop("about")](**question)
Path(sys.argv[2]).write_bytes(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
