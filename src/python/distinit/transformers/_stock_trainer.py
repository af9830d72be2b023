"""Says when a script that has imported our Trainer uses another, such as TRL's."""

import functools
from collections.abc import Callable
from typing import Any

import transformers

from distinit import _core
from distinit._patching import wrap
from distinit.transformers._trainer import Trainer


def report_stock_trainers() -> None:
    """Prints one line for each such class. It is no error, since a script may compare the two."""

    def initialize(stock: Callable[..., None], trainer: Any, *rest: Any, **options: Any) -> None:
        stock(trainer, *rest, **options)
        if not isinstance(trainer, Trainer) and trainer.is_world_process_zero():
            kind: type = type(trainer)
            _report(kind)

    wrap(transformers.Trainer, "__init__", initialize)


@functools.cache
def _report(kind: type) -> None:
    name = kind.__name__
    remedy = f"derive a class from both distinit.transformers.Trainer and {name}"
    if kind is transformers.Trainer:
        remedy = "import Trainer from distinit.transformers"
    elif kind.__module__.startswith("trl."):
        remedy = "use SFTTrainer, DPOTrainer or GRPOTrainer from distinit.trl"
    _core.alert(
        f"distinit is not in use for this {name}, so its result depends on the number of"
        f" ranks; {remedy}"
    )
