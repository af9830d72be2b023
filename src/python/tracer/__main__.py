"""Answers one question of `distinit check` about two runs.

python THIS_FOLDER ANSWER.json origin EXPECTED_FOLDER FOUND_FOLDER RANKS
python THIS_FOLDER ANSWER.json files EXPECTED_FILE FOUND_FILE TOLERANCE

`origin` finds where the runs diverge, from the tracer's folder of each. Each run had RANKS ranks.
`files` compares two files of tensors. TOLERANCE is a relative difference, or null to allow none.
"""

import json
import sys
from pathlib import Path

from distinit_tracer.files import comparison
from distinit_tracer.origin import flow

answer_file, question, expected, found, ranks_or_tolerance = sys.argv[1:]
answer_to = flow.find_origin if question == "origin" else comparison.compare
answer = answer_to(expected, found, json.loads(ranks_or_tolerance))
Path(answer_file).write_bytes(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
