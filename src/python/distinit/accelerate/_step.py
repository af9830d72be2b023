"""One training step of the script's loop, which spans several of its iterations."""

import contextlib

import torch

from distinit.accelerate._dummy_pass import dummy_pass
from distinit.accelerate._pass import Pass
from distinit.torch._sharding.exchange import serving
from distinit.torch._training import Training, seed_between_micro_batches


class OpenStep:
    """Holds the driver's blocks open while the script's code runs. All methods are collective.

    Each iteration calls `begin_round` and `end_round`. The last one then calls `finish`.
    """

    def __init__(
        self, training: Training, module: torch.nn.Module, current: Pass, number: int
    ) -> None:
        self.owner = current
        self._training = training
        self._module = module
        self._number = number
        self._next_turn = 0
        self._losses: dict[int, tuple[torch.Tensor, None]] = {}
        # The blocks of the step, of the service to other ranks, and of the round.
        self._blocks = contextlib.ExitStack()
        self._driver = self._blocks.enter_context(training.step(current.step, number))
        self._serving = self._blocks.enter_context(contextlib.ExitStack())
        self._serving.enter_context(serving(self._driver.group))
        self._round = self._blocks.enter_context(contextlib.ExitStack())

    def keep_open(self, block: contextlib.AbstractContextManager[object]) -> None:
        """Enters `block`, which ends with the step."""
        self._blocks.enter_context(block)

    def begin_round(self) -> None:
        driver, current = self._driver, self.owner
        if current.leaf is not None:
            self._round.enter_context(driver.micro_batch(self._take_turn()))
            return
        # The rounds of a sharded model are the driver's turns.
        if driver.is_sharded:
            self._round.enter_context(driver.idle_turn(self._take_turn()))
        self._round.enter_context(
            dummy_pass(self._module, precedes_micro_batch=current.has_micro_batches_left)
        )

    def end_round(self, loss: torch.Tensor) -> None:
        if self.owner.leaf is not None:
            self._losses[self.owner.leaf] = loss.detach().mean(), None
        self._round.close()

    def finish(self) -> float:
        """Sums the gradients, and returns the mean loss of all ranks' micro-batches."""
        while self._next_turn < self._driver.turns:
            with self._driver.idle_turn(self._take_turn()):
                pass
        self._serving.close()
        losses, _ = self._training.finish(self._number, self._losses)
        self._blocks.close()
        seed_between_micro_batches(self.owner.step)
        return sum(losses) / len(losses)

    def abandon(self) -> None:
        """Drops the gradients, and undoes the micro-batches' writes. Does not communicate."""
        reason = GeneratorExit()
        self._blocks.__exit__(type(reason), reason, None)

    def _take_turn(self) -> int:
        self._next_turn += 1
        return self._next_turn - 1
