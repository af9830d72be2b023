"""Distributes an evaluation's batches over the ranks, without padding or repeating any."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

from distinit import _strict
from distinit._patching import replaced
from distinit.torch._evaluation_buffers import EvaluationBuffers
from distinit.torch._host_copies import EndOfCopies
from distinit.torch._loader import StepLoader
from distinit.torch._micro_batch import evaluating
from distinit.torch._reading import batch_count
from distinit.torch._training import gather
from distinit.transformers._changes import Change
from distinit.transformers._merged import MergedAttributes

# A loss, logits and labels.
Prediction = tuple[Any, Any, Any]


class SharedEvaluation:
    """Takes the place of the `DataLoader` in Trainer's evaluation loop.

    In each round, every rank runs `prediction_step` on one batch, with `options`, and the ranks
    exchange the results. The loop is then given every batch in order, while `prediction_step` is
    replaced by the stored result. So each rank computes the metrics that one process would.
    """

    def __init__(
        self, trainer: Any, steps: StepLoader, merged: MergedAttributes, **options: Any
    ) -> None:
        self._merged = merged
        self._trainer = trainer
        self._steps = steps
        self._options = options
        # Accelerate reads this.
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps.loader, name)

    def __len__(self) -> int:
        return batch_count(self._steps.loader)

    def __iter__(self) -> Iterator[Any]:
        is_batched = self._steps.loader.batch_sampler is not None
        buffers = EvaluationBuffers(self._trainer.model)
        all_changes = []
        GradientState()._add_dataloader(self)
        try:
            for step in self._steps:
                lengths = step._share.lengths if is_batched else {}
                results = {
                    leaf: (*self._run(batch, lengths.get(leaf)), buffers.undo_writes())
                    for leaf, batch in step._by_leaf()
                }
                of_all_ranks = gather(step._group, results, "evaluation")
                for leaf, (result, changes, problems) in enumerate(of_all_ranks):
                    all_changes.append(changes)
                    for problem in problems:
                        _strict.refuse(
                            step._group, problem, topic="evaluation writes", on_all_ranks=True
                        )
                    self.end_of_dataloader = step.is_last and leaf == step.size - 1
                    yield from self._replay(*send_to_device(result, self._trainer.args.device))
            buffers.check_large_buffers(self._steps._group)
            # A round has as many batches as there are ranks, so no batch may see these earlier.
            for changes in all_changes:
                self._merged.apply(changes)
        finally:
            GradientState()._remove_dataloader(self)

    def _run(
        self, batch: Any, length: int | None
    ) -> tuple[tuple[Any, int, Prediction], dict[str, Change]]:
        trainer, args = self._trainer, self._trainer.args
        length = length or find_batch_size(batch) or args.eval_batch_size
        # Trainer's loop wants the inputs for their number alone, unless the metrics ask for them.
        inputs = batch if "inputs" in args.include_for_metrics else {"": torch.empty(length, 0)}
        with evaluating(self._steps._group), self._merged.recording() as changes:
            batch = send_to_device(batch, args.device)
            loss, logits, labels = trainer.prediction_step(trainer.model, batch, **self._options)
            # This runs before the logits are sent, since users shrink them with it.
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        EndOfCopies(args.device).wait()
        return (inputs, length, send_to_device((loss, logits, labels), "cpu")), changes

    def _replay(self, inputs: Any, length: int, prediction: Prediction) -> Iterator[Any]:
        """Yields one batch to Trainer's loop, which gets `prediction` as its result."""
        # Trainer repeats the loss as if every batch were full, and gathers it first. That gather is
        # given the loss with the batch's real length.
        loss, _logits, _labels = prediction
        losses = [] if loss is None else [loss.repeat(length)]
        with replaced(
            self._trainer,
            prediction_step=lambda *_, **__: prediction,
            preprocess_logits_for_metrics=None,
            gather_function=lambda values: losses.pop() if losses else values,
        ):
            yield inputs
