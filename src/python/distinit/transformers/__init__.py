"""Hugging Face's Trainer, with the same bits on any number of ranks.

    from distinit.transformers import Trainer

From this import on, `TrainingArguments` take their rank and device from distinit.
"""

from distinit.transformers._accelerate import take_over_device_setup
from distinit.transformers._trainer import Trainer

take_over_device_setup()

__all__ = ["Trainer"]
