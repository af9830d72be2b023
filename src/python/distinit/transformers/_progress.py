"""What Trainer's loop knows of a run, and leaves out of its checkpoints."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer

from distinit._patching import replaced


@dataclasses.dataclass
class Progress:
    """The losses, flags and callback states that a resumed run needs to log as before.

    It is stored as JSON under the names of its fields, so a field must keep its name.
    """

    # The epoch, and the number of its steps so far, until `on_epoch_end` has been called.
    open_epoch: list[int] | None = None
    # The values of the last step, for a log at the end of the epoch.
    grad_norm: float | None = None
    learning_rate: float | None = None
    # Whether the model is in evaluation mode, by which TRL chooses the metrics of that log.
    follows_evaluation: bool = False

    # `logged_loss` sums the losses from `first_step` to the last log, and `unlogged_loss` the rest.
    first_step: int = 0
    last_logged_step: int = 0
    logged_loss: float = 0.0
    unlogged_loss: float = 0.0

    # The steps whose checkpoints only a signal has caused, and an unbroken run would not have.
    unscheduled_steps: list[int] = dataclasses.field(default_factory=list)
    callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_state(cls, saved: Mapping[str, Any] | None, step: int) -> "Progress":
        """Without a saved state, the losses are counted from `step`."""
        if saved is None:
            return cls(first_step=step, last_logged_step=step)
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in saved.items() if name in names})

    def note_save(
        self, step: int, grad_norm: Any, learning_rate: Any, *, is_scheduled: bool
    ) -> None:
        self.grad_norm = None if grad_norm is None else float(grad_norm)
        self.learning_rate = None if learning_rate is None else float(learning_rate)
        self.unscheduled_steps = [other for other in self.unscheduled_steps if other != step]
        if not is_scheduled:
            self.unscheduled_steps.append(step)

    def read_losses(self, trainer: Trainer) -> None:
        self.last_logged_step = trainer._globalstep_last_logged
        self.logged_loss = trainer._total_loss_scalar
        self.unlogged_loss = trainer._tr_loss.item()

    def restore_losses(self, trainer: Trainer) -> None:
        trainer._globalstep_last_logged = self.last_logged_step
        trainer._total_loss_scalar = self.logged_loss
        trainer._tr_loss.fill_(self.unlogged_loss)

    def finish(self, trainer: Trainer, finalize: Callable[[], Any]) -> Any:
        """Calls Trainer's `finalize`, and makes `train_loss` cover the steps before a resume."""
        self.read_losses(trainer)
        steps = trainer.state.global_step - self.first_step
        mean = (self.logged_loss + self.unlogged_loss) / max(steps, 1)

        def log_the_mean(metrics: dict[str, float], *arguments: Any, **options: Any) -> None:
            # Only the first log is Trainer's summary.
            patch.close()
            metrics["train_loss"] = mean
            trainer.log(metrics, *arguments, **options)

        with contextlib.ExitStack() as patch:
            patch.enter_context(replaced(trainer, log=log_the_mean))
            return finalize()._replace(training_loss=mean)
