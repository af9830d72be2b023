"""Horovod's callbacks for Keras."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from distinit.horovod._basics import rank, size
from distinit.horovod._process_sets import bad_value
from distinit.horovod.tensorflow._collectives import allreduce, broadcast_variables

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives all ranks `root_rank`'s model and optimizer, after the first batch has built them."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._local = {id(variable) for variable in local_variables or []}
        self._is_done = False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Keras turns XLA on wherever there is a GPU, and XLA cannot compile the reduction.
        if model.jit_compile and size() > 1:
            model.jit_compile = False
            model.train_function = None

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._is_done:
            return
        variables = [*self.model.weights, *self.model.optimizer.variables]
        broadcast_variables(
            (one for one in variables if id(one) not in self._local), self.root_rank
        )
        self._is_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages an epoch's metrics over the ranks. List it before the callbacks that use them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for name, value in sorted((logs or {}).items()):
            average = allreduce(np.asarray(value, np.float64), name=f"metric {name}").numpy()
            logs[name] = average if average.ndim else float(average)  # type: ignore[index]


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """From `start_epoch` until `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    Without `staircase`, it sets the rate for each batch, with a fractional epoch. A Keras optimizer
    freezes its momentum when it is traced, so `momentum_correction` has no effect.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else lambda _epoch: multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self.steps_per_epoch):
            raise bad_value(
                f"{type(self).__name__} cannot tell an epoch's length; pass steps_per_epoch"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or has_ended or (self.staircase and batch > 0):
            return
        fraction = 0 if self.staircase else batch / (self.steps_per_epoch or 1)
        self.model.optimizer.learning_rate = self.initial_lr * self.multiplier(
            self._epoch + fraction
        )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate linearly from `initial_lr / size()` to `initial_lr`, in `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            rate = float(self.model.optimizer.learning_rate)
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {rate:g}.")
