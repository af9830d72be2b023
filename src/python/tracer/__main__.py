"""Answers one question of `distinit check` about two runs.

python FOLDER ANSWER.json origin EXPECTED FOUND RANKS
python FOLDER ANSWER.json files EXPECTED FOUND TOLERANCE
"""

import json
import sys
from pathlib import Path

from distinit_tracer.files import comparison
from distinit_tracer.origin import flow

answer_file, question, expected, found, number = sys.argv[1:]
answer_to = flow.find_origin if question == "origin" else comparison.compare
answer = answer_to(expected, found, json.loads(number))
Path(answer_file).write_bytes(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
