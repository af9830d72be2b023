"""Shares an evaluation's batches out, and shows Trainer's loop all their results in order."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

from distinit._core import Context
from distinit.torch._loader import StepLoader
from distinit.torch._reading import batch_count
from distinit.torch._training import gather


class SharedEvaluation:
    """Stands in for the `DataLoader`. `result` belongs to the batch that was yielded last."""

    def __init__(
        self,
        dist: Context,
        steps: StepLoader,
        predict: Callable[[Any], tuple[Any, ...]],
        args: Any,
    ) -> None:
        self._dist = dist
        self._steps = steps
        self._predict = predict
        self._args = args
        self.result: tuple[Any, ...] = ()
        # Accelerate reads these two, to weigh a short last batch by its size.
        self.end_of_dataloader = False
        self.remainder = -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps.loader, name)

    def __len__(self) -> int:
        return batch_count(self._steps.loader)

    def __iter__(self) -> Iterator[Any]:
        GradientState()._add_dataloader(self)
        try:
            # Random masks are the same in every evaluation.
            self._steps.set_epoch(0)
            for step in self._steps:
                own = [self._run(batch) for batch in step.for_evaluation()]
                for leaf, (inputs, result) in enumerate(gather(self._dist, own, "evaluation")):
                    self.end_of_dataloader = step._share.is_last and leaf == step.size - 1
                    self.remainder = (find_batch_size(inputs) or 0) % self._args.eval_batch_size
                    self.result = send_to_device(result, self._args.device)
                    yield send_to_device(inputs, self._args.device)
        finally:
            GradientState()._remove_dataloader(self)

    def _run(self, batch: Any) -> tuple[Any, tuple[Any, ...]]:
        size = find_batch_size(batch)
        # Trainer's loop wants the inputs for their number alone, unless the metrics ask for them.
        stub = {} if size is None else {"rows": torch.empty(size, 0)}
        inputs = batch if "inputs" in self._args.include_for_metrics else stub
        result = self._predict(send_to_device(batch, self._args.device))
        return inputs, send_to_device(result, "cpu")
