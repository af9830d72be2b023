"""Runs all of a rank's micro-batches within what Lightning takes for one batch."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from distinit.lightning._metrics import Metrics, Record
from distinit.torch._digest import parts_of
from distinit.torch._host_copies import start_copy_to_host
from distinit.torch._loader import Step
from distinit.torch._training import Training, number_on, seed_between_micro_batches, unsupported


class TrainingStep:
    """One step, which Lightning's loop sees as a single batch.

    Lightning moves `first_batch()` to the device and passes it to the batch hooks. `transfer_rest`
    moves the other micro-batches, and `run` computes them all. If a hook may read the batch, every
    rank shows Lightning micro-batch 0, so that the hook acts alike on any layout. Otherwise a rank
    shows one of its own.
    """

    def __init__(self, module: Any, step: Step, training: Training, metrics: Metrics) -> None:
        self._module = module
        self._step = step
        self._training = training
        self._metrics = metrics
        self._has_hooks = step._plan.extra_load == "always"
        self._first_leaf = 0 if self._has_hooks else next(iter(step._batches), 0)
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.is_transferred = False

    def first_batch(self) -> Any:
        """The batch for Lightning's loop. This seeds the transfer hooks, which run next."""
        self._step._seed(self._first_leaf, "transfer")
        batch = self._step._share.batches[self._first_leaf]
        if batch is None:
            raise unsupported("a batch of None", "return None from training_step to skip one")
        return batch

    def transfer_rest(self, first: Any) -> None:
        """Runs the transfer hooks on the other micro-batches. `first` has been through them."""
        self.is_transferred = True
        step, trainer = self._step, self._module.trainer
        for leaf, batch in step._batches.items():
            if leaf == self._first_leaf:
                step._batches[leaf] = first
                continue
            step._seed(leaf, "transfer")
            batch = trainer.precision_plugin.convert_input(batch)
            batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
            step._batches[leaf] = trainer.strategy.batch_to_device(batch)
        self._shown = first, _versions_of(first)
        seed_between_micro_batches(step)

    def run(self, training_step: Callable[[Any], Any]) -> dict[str, Any]:
        """Collective. Returns the mean loss, and for hooks the first micro-batch's outputs."""
        step, trainer = self._step, self._module.trainer
        self._refuse_unsupported()
        loop, precision = trainer.fit_loop.epoch_loop, trainer.precision_plugin

        def compute(leaf: int, batch: Any) -> tuple[torch.Tensor | None, tuple[Record, Any]]:
            with self._metrics.recording(loop, batch, is_shared=True) as record:
                # A short step is not scaled up, as under accumulate_grad_batches.
                output = ClosureResult.from_training_step_output(training_step(batch))
                if output.closure_loss is not None and not trainer.fit_loop._skip_backward:
                    loss = output.closure_loss / step._plan.micro_batches
                    loss = precision.pre_backward(loss, self._module)
                    precision.backward(loss, self._module, trainer.optimizers[0])
            is_shown = leaf == 0 and self._has_hooks
            shared = output.extra if is_shown else {}
            return output.loss, apply_to_collection(
                (record, shared), torch.Tensor, start_copy_to_host, allow_frozen=True
            )

        losses, results = self._training.run(step, trainer.global_step, compute)
        self._metrics.apply([record for record, _ in results], loop._results)
        # Lightning clears the gradients after `training_step`, so they are kept here until
        # `restore_gradients`.
        self._gradients = [(tensor, tensor.grad) for tensor in self._module.parameters()]
        for tensor, _ in self._gradients:
            tensor.grad = None

        place = trainer.strategy.root_device
        extra = move_data_to_device(results[0][1], place)
        return {"loss": number_on(place, sum(losses) / len(losses)), **extra}

    def restore_gradients(self) -> None:
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        self._gradients = []

    def _refuse_unsupported(self) -> None:
        trainer = self._module.trainer
        # Stochastic weight averaging sets both, for an epoch that only updates BatchNorm.
        if trainer.accumulate_grad_batches != 1 and not trainer.fit_loop._skip_backward:
            raise unsupported(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches}",
                "multiply micro_batches by it instead",
            )
        batch, versions = self._shown
        self._shown = None, _versions_of(None)
        if _versions_of(batch) != versions:
            raise unsupported(
                "changing the batch in on_train_batch_start",
                "that hook sees only one of a rank's micro-batches; use on_after_batch_transfer",
            )


def _versions_of(batch: Any) -> list[tuple[str, int, int]]:
    """The name, identity and write count of each tensor, by which a change is noticed."""
    return [
        (name, id(part), 0 if part.is_inference() else part._version)
        for name, part in parts_of(batch)
        if isinstance(part, torch.Tensor)
    ]
