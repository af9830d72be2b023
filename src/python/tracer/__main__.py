"""Answers one question of `distinit check` or `distinit diff` about two runs.

python THIS_FOLDER ANSWER.json origin EXPECTED_FOLDER FOUND_FOLDER RANKS
python THIS_FOLDER ANSWER.json files EXPECTED_FILE FOUND_FILE TOLERANCE
python THIS_FOLDER ANSWER.json checkpoints FIRST SECOND AS_JSON

`origin` finds where the runs diverge, from the tracer's folder of each. Each run had RANKS ranks.
`files` compares two files of tensors. TOLERANCE is a relative difference, or null to allow none.
`checkpoints` compares two checkpoints. Its report is JSON if AS_JSON is true, and otherwise text.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distinit_tracer.checkpoints import report
from distinit_tracer.files import comparison
from distinit_tracer.origin import flow

QUESTIONS: dict[str, Callable[[str, str, Any], Any]] = {
    "origin": flow.find_origin,
    "files": comparison.compare,
    "checkpoints": report.report_on,
}

answer_file, question, expected, found, setting = sys.argv[1:]
answer = QUESTIONS[question](expected, found, json.loads(setting))
Path(answer_file).write_bytes(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
