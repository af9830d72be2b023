"""`distinit check --torch` puts this folder on PYTHONPATH, so every Python process runs this."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import distinit_tracer.record

distinit_tracer.record.start()

# This file hides any sitecustomize of the user or the distribution, so it runs that one too.
_others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_spec = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _spec is not None and _spec.loader is not None:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
