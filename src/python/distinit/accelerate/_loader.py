"""The loader that `prepare` returns. It keeps the position from which its next pass starts."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch

from distinit import _log
from distinit._collectives import allgather_object
from distinit._errors import bad_input
from distinit.torch import _dealing
from distinit.torch._loader import Step, StepLoader
from distinit.torch._reading import batch_count, batch_size_of

# Where the script stands in relation to the latest training loop over a loader.
Stage = Literal["before training", "in the loop", "left the loop", "after the loop"]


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

        # The state of `steps` after the latest step. An epoch's last step leads to the next epoch.
        self._position = steps.state_dict()
        self._stage: Stage = "before training"
        # Whether a checkpoint or `skip` has set the position, and no step has been taken since.
        self._is_resuming = False
        # Whether `skip` has passed over all that was left of an epoch.
        self._skips_pass = False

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

    @property
    def resumes_within_epoch(self) -> bool:
        return self._is_resuming and self._position["step"] > 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position["epoch"]:
            self._begin_epoch(operator.index(epoch))

    def skip(self, batches: int) -> "PreparedLoader":
        """Makes the next pass start after that many batches, counted on all ranks together."""
        count, epoch = self.steps.micro_batches, self._position["epoch"]
        is_whole_epoch = batches >= self._length_if_known()
        if self._is_resuming and self._stage in ("in the loop", "left the loop"):
            self._skip_to_checkpoint(batches)
        elif is_whole_epoch:
            self._skips_pass = True
            self._begin_epoch(epoch + 1)
        elif batches % count != 0 or batches < 0:
            raise bad_input(
                f"skip_first_batches cannot skip {batches} batches, since a step has {count} on all"
                f" ranks together; pass the epoch's steps so far times {count}"
            )
        elif batches > 0:
            self._move_to(epoch, batches // count)
            self._is_resuming = True
        return self

    def state_dict(self) -> dict[str, Any]:
        return {**self._position, "stage": self._stage}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps.load_state_dict(state)
        self._position, self._stage = self.steps.state_dict(), state["stage"]
        self._is_resuming, self._skips_pass = True, False

    # For `Pass` and `Loop`

    def read(self, *, in_rounds: bool, resumes: bool) -> Iterator[Step]:
        """Starts to read an epoch. `resumes` starts at the position, and not at the first batch."""
        if self._stage == "left the loop" and self._position["step"] > 0:
            if resumes:
                raise bad_input(
                    "the checkpoint was saved after the script had left its loop within an epoch;"
                    " call accelerator.skip_first_batches with that epoch's batches so far to go on"
                    " there, or with 0 to begin the next epoch"
                )
            if not self._is_resuming:
                self._begin_epoch(self._position["epoch"] + 1)
        start = {} if resumes else {"step": 0, "digest": ""}
        self.steps.load_state_dict(self._position | start)
        self.steps._deals_in_rounds = in_rounds
        return iter(self.steps)

    def note_step(self, *, is_own: bool) -> None:
        """Records that a step is done, with this loader's batches or with another's."""
        if is_own:
            self._position, self._stage = self.steps.state_dict(), "in the loop"
            self._is_resuming = False
        elif self._stage == "before training":
            # So an evaluation's random numbers do not depend on how many came before a resume.
            self._move_to(0, 0)

    def end_pass(self, *, has_trained: bool, is_complete: bool) -> None:
        if has_trained:
            self._stage = "after the loop" if is_complete else "left the loop"
        elif is_complete and self._stage == "before training":
            self._begin_epoch(self._position["epoch"] + 1)

    def _skip_to_checkpoint(self, batches: int) -> None:
        """The checkpoint knows the position. The number only tells which epoch the script is in."""
        done = self._position["step"] * self.steps.micro_batches
        if done == 0:
            if 0 != batches < self._length_if_known() < math.inf:
                raise bad_input(
                    f"skip_first_batches cannot skip {batches} batches, since the checkpoint is at"
                    f" the end of an epoch; pass 0 in the next epoch, or {len(self)} in that one"
                )
            self._skips_pass = batches > 0
        elif batches == 0 and self._stage == "left the loop":
            self._begin_epoch(self._position["epoch"] + 1)
        else:
            self._stage = "in the loop"
            if batches != done and self.steps._group.rank == 0:
                _log.warn(
                    f"skip_first_batches skips {done} batches and not {batches}, since that is"
                    " where the checkpoint was saved; count the batches of all ranks together"
                )

    def _begin_epoch(self, epoch: int) -> None:
        self._move_to(epoch, 0)
        self._is_resuming = False
        if self._stage != "before training":
            self._stage = "after the loop"

    def _move_to(self, epoch: int, step: int) -> None:
        self._position |= {"epoch": epoch, "step": step, "digest": ""}

    def _length_if_known(self) -> float:
        try:
            return len(self)
        except TypeError:
            return math.inf
