"""Lightning, with the same bits on any number of ranks.

trainer = lightning.Trainer(strategy=distinit.lightning.Strategy(micro_batches=8))
"""

from distinit.lightning._strategy import Strategy

__all__ = ["Strategy"]
