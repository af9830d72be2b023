"""What a layer above our Trainer, such as TRL's, adds to its steps and checkpoints."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from distinit.torch._loader import Step
from distinit.transformers._merged import MergedAttributes


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


@dataclasses.dataclass
class Additions:
    merged: MergedAttributes
    # By name, other objects whose state a checkpoint holds. It is the same on all ranks.
    saved: dict[str, Stateful] = dataclasses.field(default_factory=dict)
    # More entries for the checkpoint's manifest, which a resumed run must keep.
    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    # Collective. It wraps a step's micro-batches, and may replace their batches.
    around_step: Callable[[Step], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    # The samples in a micro-batch, if `around_step` changes their number.
    batch_size: int | None = None

    def state_dict(self) -> dict[str, Any]:
        states = {name: owner.state_dict() for name, owner in self._owners().items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, owner in self._owners().items():
            if name in state:
                owner.load_state_dict(state[name])

    def _owners(self) -> dict[str, Stateful]:
        return {"merged_attributes": self.merged, **self.saved}
