"""Hugging Face's Trainer, with the same bits on any number of ranks.

    from distinit.transformers import Trainer

From this import on, `TrainingArguments` take their rank and device from distinit.
"""

from distinit._startup import prepare_for_adapter

# This comes before the slow imports, which a restart of Python would repeat.
prepare_for_adapter()

from distinit.transformers._arguments import take_over_device_setup  # noqa: E402
from distinit.transformers._stock_trainer import report_stock_trainers  # noqa: E402
from distinit.transformers._trainer import Trainer  # noqa: E402

take_over_device_setup()
report_stock_trainers()

__all__ = ["Trainer"]
