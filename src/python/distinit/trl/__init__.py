"""TRL's trainers, with the same bits and the same logs on any number of ranks.

    from distinit.trl import SFTConfig, SFTTrainer

The configuration classes are TRL's own. From this import on, they describe the whole job as if it
were one device.
"""

from typing import NoReturn

from distinit._patching import require_version
from distinit._startup import prepare_for_adapter

# This comes before the slow imports, which a restart of Python would repeat.
prepare_for_adapter()
require_version("trl", (1, 21), (1, 22))

from trl import DPOConfig, GRPOConfig, SFTConfig  # noqa: E402

from distinit.trl._dpo import DPOTrainer  # noqa: E402
from distinit.trl._grpo import GRPOTrainer, size_batches_for_one_device  # noqa: E402
from distinit.trl._sft import SFTTrainer  # noqa: E402

size_batches_for_one_device()

__all__ = ["DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer"]


def __getattr__(name: str) -> NoReturn:
    if name.endswith("Trainer"):
        raise ImportError(
            f"TRL's {name} is not supported; distinit.trl has SFTTrainer, DPOTrainer and"
            " GRPOTrainer"
        )
    raise AttributeError(f"module 'distinit.trl' has no attribute {name!r}")
