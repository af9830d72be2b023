"""One pass of the script's loop over a prepared loader, in which all ranks go round equally often.

A round is one iteration on all ranks. A rank that has no micro-batch in a round gets a copy of
another batch, and makes a dummy pass. Training deals a step's micro-batches as the gradient sum
needs them, and an evaluation deals them in their order.

Which of the two a loop does is seen only during its first round, so the dealing starts from a
guess. A wrong guess costs one round. Rank 0 has the first batch in any case, and the other ranks'
batches become dummies.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from accelerate.utils import send_to_device

from distinit import _strict
from distinit._errors import bad_input
from distinit.accelerate._loader import PreparedLoader
from distinit.torch._loader import Step

# For each rank, its leaf in one round, or None for a dummy pass.
Round = tuple[int | None, ...]


class Pass:
    """Iterates over the batches that this rank's loop gets. All its work is collective."""

    def __init__(self, loader: PreparedLoader, *, expects_training: bool, is_sharded: bool) -> None:
        self.loader = loader
        self.has_begun = False
        # None until the loop has shown it.
        self.is_training: bool | None = None
        self.has_had_dummies = False
        # Accelerate's `GradientState` reads these two.
        self.end_of_dataloader = False
        self.remainder = -1

        self._group = loader.steps._group
        self._is_sharded = is_sharded
        self._deals_for_training = expects_training
        self._resumes = expects_training and loader.resumes_within_epoch
        self._steps = loader.read(in_rounds=self._is_in_rounds, resumes=self._resumes)
        self.step: Step
        # The step's current round, and those that follow.
        self._rounds: list[Round] = []
        # A batch of the step that the script has not seen, and so has not changed.
        self._spare: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        del self._rounds[:1]
        if not self._rounds:
            self.step = next(self._steps)
            self._plan(self._rows())
        self.has_begun = True
        self._note_round()
        if self.leaf is None:
            batch = copy.deepcopy(self._spare)
        else:
            # The driver seeds the micro-batch itself, so these numbers have a stream of their own.
            self.step._seed(self.leaf, "loop")
            batch = self.step._batches[self.leaf]
        device = self.loader.device
        return batch if device is None else send_to_device(batch, device)

    @property
    def leaf(self) -> int | None:
        """This rank's micro-batch in the current round, or None if that is a dummy pass."""
        return self._rounds[0][self._group.rank]

    @property
    def is_last_round(self) -> bool:
        """Whether the step ends with the current round."""
        return len(self._rounds) == 1

    @property
    def has_dummies_now(self) -> bool:
        return None in self._rounds[0]

    @property
    def has_micro_batches_left(self) -> bool:
        """Whether this rank has one in a later round of the step."""
        return any(later[self._group.rank] is not None for later in self._rounds[1:])

    def settle(self, *, is_training: bool) -> None:
        """Records what the loop does, once its first round has shown that."""
        if self.is_training is not None:
            return
        self.is_training = is_training
        if is_training == self._deals_for_training:
            return
        if self.loader.resumes_within_epoch:
            raise bad_input(
                "this loader was resumed within an epoch, so distinit must know in advance whether"
                " the loop trains or evaluates; call model.train() or model.eval() before the loop"
            )
        guessed = self._leaves_of_ranks()
        self._deals_for_training = is_training
        if self._leaves_of_ranks() != guessed:
            self._deal_again()

    @property
    def _is_in_rounds(self) -> bool:
        return self._is_sharded or not self._deals_for_training

    def _leaves_of_ranks(self) -> list[range]:
        count, size = self.loader.steps.micro_batches, self._group.size
        if self._is_in_rounds:
            return [range(rank, count, size) for rank in range(size)]
        return self.loader.consecutive_leaves

    def _rows(self) -> list[list[int | None]]:
        """For each rank, its leaves in this step. An epoch's last step may be short."""
        size = self.step.size
        return [[leaf for leaf in leaves if leaf < size] for leaves in self._leaves_of_ranks()]

    def _deal_again(self) -> None:
        guessed = self.step._summary()
        self._steps = self.loader.read(in_rounds=self._is_in_rounds, resumes=False)
        self.step = next(self._steps, self.step)
        if self.step._summary() != guessed:
            _strict.refuse(
                self._group,
                "this loader gave other samples when distinit read its start again; call"
                " model.train() or model.eval() before the loop, so that one reading is enough",
                on_all_ranks=True,
            )
        first, *others = self._rows()
        self._plan([[0, None, *first[1:]], *([None, *row] for row in others)])
        self._note_round()

    def _plan(self, rows: list[list[int | None]]) -> None:
        rounds = itertools.zip_longest(*rows)
        self._rounds = [leaves for leaves in rounds if set(leaves) != {None}]
        if any(leaves[self._group.rank] is None for leaves in self._rounds):
            self._spare = copy.deepcopy(next(iter(self.step._share.batches.values())))

    def _note_round(self) -> None:
        self.has_had_dummies |= self.has_dummies_now
        self.end_of_dataloader = self.step.is_last and self.is_last_round
