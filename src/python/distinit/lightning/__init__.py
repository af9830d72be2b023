"""Lightning, with the same bits on any number of ranks.

trainer = lightning.Trainer(strategy=distinit.lightning.Strategy(micro_batches=8))
"""

from distinit._startup import prepare_for_adapter

# This comes before the slow imports, which a restart of Python would repeat.
prepare_for_adapter()

from distinit.lightning._strategy import Strategy  # noqa: E402

__all__ = ["Strategy"]
