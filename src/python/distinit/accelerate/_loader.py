"""The loader that `prepare` returns. It keeps the position from which its next pass starts."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distinit._collectives import allgather_object
from distinit._errors import bad_input
from distinit.torch import _dealing
from distinit.torch._loader import Step, StepLoader
from distinit.torch._reading import batch_count, batch_size_of


class PreparedLoader:
    """Stands in for Accelerate's loader. Its other attributes are those of the script's loader.

    Its length counts the batches of all ranks, so a schedule that is computed from it does not
    depend on their number. A rank goes round the loop fewer times than that.
    """

    def __init__(
        self,
        steps: StepLoader,
        iterate: Callable[["PreparedLoader"], Iterator[Any]],
        device: torch.device | None,
    ) -> None:
        self.base_dataloader = steps.loader
        self.device = device
        self.steps = steps
        self._iterate = iterate
        # A rank without a micro-batch needs a batch for its dummy pass.
        steps._extra_load = "when idle"
        own = _dealing.own_leaves(
            steps._group, steps.micro_batches, steps.max_ranks, in_rounds=False
        )
        # By rank, its leaves when a replicated model trains.
        self.consecutive_leaves = allgather_object(steps._group, own, name="prepare")

        # The state of `steps` from which the training would go on.
        self._position = steps.state_dict()
        # Whether the next training starts there even within an epoch, as it does after a resume.
        self.resumes_within_epoch = False
        # The numbers by which a script may have counted the epoch's batches up to that position.
        self._counts: list[int] = []
        # Whether `skip` has passed over all that was left of an epoch.
        self._skips_pass = False
        self._has_trained = False

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has any.
        return getattr(vars(self).get("base_dataloader"), name)

    def __len__(self) -> int:
        return batch_count(self.base_dataloader)

    def __iter__(self) -> Iterator[Any]:
        skips_pass, self._skips_pass = self._skips_pass, False
        return iter(()) if skips_pass else self._iterate(self)

    @property
    def total_batch_size(self) -> int | None:
        return batch_size_of(self.base_dataloader)

    @property
    def total_dataset_length(self) -> int:
        return len(self.base_dataloader.dataset)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position["epoch"]:
            self._move_to(operator.index(epoch), 0)
            self.resumes_within_epoch, self._counts = False, []

    def skip(self, batches: int) -> "PreparedLoader":
        """Makes the next pass start after that many batches, counted on all ranks together."""
        count, epoch = self.steps.micro_batches, self._position["epoch"]
        if batches in self._counts:
            self._skips_pass = self._position["step"] == 0
        elif batches >= self._length_if_known():
            self._skips_pass, self.resumes_within_epoch = True, False
            self._move_to(epoch + 1, 0)
        elif batches % count != 0 or batches < 0:
            raise bad_input(
                f"skip_first_batches cannot skip {batches} batches, since a step has {count} on all"
                f" ranks together; pass the epoch's steps so far times {count}. After load_state,"
                " the loader goes on at the right batch without this call"
            )
        elif batches > 0:
            self._move_to(epoch, batches // count)
            self.resumes_within_epoch = True
        return self

    def state_dict(self) -> dict[str, Any]:
        return {**self._position, "counts": self._counts, "has_trained": self._has_trained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps.load_state_dict(state)
        self._position = self.steps.state_dict()
        self._counts, self._has_trained = list(state["counts"]), state["has_trained"]
        self.resumes_within_epoch, self._skips_pass = state["step"] > 0, False

    # For `Pass`

    def read(self, *, in_rounds: bool, resumes: bool) -> Iterator[Step]:
        """Starts to read the current epoch. Reading alone does not move the position."""
        start = {} if resumes else {"step": 0, "digest": ""}
        self.steps.load_state_dict(self._position | start)
        self.steps._deals_in_rounds = in_rounds
        return iter(self.steps)

    def note_step(self, step: Step, iterations: int) -> None:
        """Records that `step` is done, after this pass has gone round the loop that many times."""
        steps, count = step._share.index + 1, self.steps.micro_batches
        self._position = self.steps.state_dict()
        self._counts = [steps * count, (steps - 1) * count + step.size, steps, iterations]
        self._has_trained, self.resumes_within_epoch = True, False

    def end_pass(self, epoch: int, *, has_trained: bool) -> None:
        """Goes on to the next epoch. An evaluation of the training data does not change it."""
        if has_trained or not (self._has_trained or self.resumes_within_epoch):
            if self._position["step"] > 0:
                self._counts = []
            self._move_to(epoch + 1, 0)

    def _move_to(self, epoch: int, step: int) -> None:
        self._position |= {"epoch": epoch, "step": step, "digest": ""}

    def _length_if_known(self) -> float:
        try:
            return len(self)
        except TypeError:
            return float("inf")
