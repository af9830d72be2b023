"""Answers one question of `distinit check`: python FOLDER QUESTION.json ANSWER.json."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distinit_tracer.files import comparison
from distinit_tracer.origin import flow

_QUESTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "origin": flow.find_origin,
    "files": comparison.compare,
}


def _decode_path(fields: dict[str, Any]) -> Any:
    """A path comes as a list of bytes, since it need not be UTF-8."""
    return os.fsdecode(bytes(fields["path_bytes"])) if "path_bytes" in fields else fields


question = json.loads(Path(sys.argv[1]).read_bytes(), object_hook=_decode_path)
answer = _QUESTIONS[question.pop("about")](**question)
Path(sys.argv[2]).write_bytes(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
