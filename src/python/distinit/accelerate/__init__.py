"""Hugging Face's Accelerator, with the same bits on any number of ranks.

from distinit.accelerate import Accelerator
"""

from distinit._patching import require_version
from distinit._startup import prepare_for_adapter

# This comes before the slow imports, which a restart of Python would repeat.
prepare_for_adapter()
require_version("accelerate", (1, 16), (2, 0))

from distinit.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
