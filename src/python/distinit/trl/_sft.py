"""Supervised fine-tuning."""

import trl

from distinit.trl._base import TokenCountingTrainer


class SFTTrainer(TokenCountingTrainer, trl.SFTTrainer):
    """`trl.SFTTrainer`, with the same bits and the same logs on any number of ranks.

    It also takes `micro_batches` and `max_ranks`, as `distinit.transformers.Trainer` does.
    """

    _ARGUMENTS_IN_MANIFEST = (
        "assistant_only_loss",
        "completion_only_loss",
        "loss_type",
        "max_length",
        "packing",
        "packing_strategy",
        "pad_to_multiple_of",
        "padding_free",
    )
