"""Calls the user's callbacks, and brings their state through a checkpoint.

A callback declares its state by deriving from `ExportableState`, as `EarlyStoppingCallback` does.
Trainer saves that state, but by default never restores it.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState


class Callbacks:
    """Calls the callbacks during one `train()`, and saves and restores their declared state.

    It also remembers which callback has stopped the training, so that a resumed run stops too.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # The arguments that the script has given each stateful callback.
        self._given = {
            key: copy.deepcopy(_arguments_of(callback)) for key, callback in self._stateful()
        }
        # The stateful callback that has stopped the training.
        self._stopped_by: str | None = None

    def call(self, event: str, args: Any, state: Any, control: Any, **options: Any) -> Any:
        """Does what the handler's `call_event` does, and notes which callback stops the run."""
        handler = self._trainer.callback_handler
        single = copy.copy(handler)
        for callback in handler.callbacks:
            single.callbacks, was_stopping = [callback], control.should_training_stop
            control = type(handler).call_event(single, event, args, state, control, **options)
            if control.should_training_stop and not was_stopping:
                keys = (key for key, stateful in self._stateful() if stateful is callback)
                self._stopped_by = next(keys, None)
        return control

    def state_dict(self) -> dict[str, Any]:
        is_stopping = self._trainer.control.should_training_stop
        return {
            "given": self._given,
            "states": {key: _to_json(callback.state()) for key, callback in self._stateful()},
            "stopped_by": self._stopped_by if is_stopping else None,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """`saved` is a `state_dict()`, or is empty for a checkpoint that has only Trainer's."""
        stock_states = self._trainer.state.stateful_callbacks
        for key, callback in self._stateful():
            # Trainer cannot save a callback that the resumed script has added.
            stock_state = stock_states.setdefault(type(callback).__name__, callback.state())
            if "states" in saved:
                state = _from_json(saved["states"].get(key)) or {}
            else:
                # Trainer mixes the states of several callbacks of one class in a list.
                state = stock_state if isinstance(stock_state, dict) else {}
            values = dict(state.get("attributes", {}))
            if self._is_unchanged(key, saved):
                # An argument that training has changed is state as well.
                values |= {
                    name: value
                    for name, value in state.get("args", {}).items()
                    if value != self._given[key].get(name) and hasattr(callback, name)
                }
            for name, value in values.items():
                _assign(callback, name, value)

    def lasting_stop(self, saved: dict[str, Any]) -> str | None:
        """The callback that had stopped the saved run, if this script has it too and unchanged.

        A callback without a state may be a time limit, after which the user means to go on.
        """
        key = saved.get("stopped_by")
        self._stopped_by = key if key and self._is_unchanged(key, saved) else None
        return self._stopped_by

    def _is_unchanged(self, key: str, saved: dict[str, Any]) -> bool:
        if key not in self._given or key not in saved.get("given", {}):
            return False
        return bool(json.loads(json.dumps(self._given[key])) == saved["given"][key])

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        """The stateful callbacks, keyed as "MyCallback" and, for a second, "MyCallback 2"."""
        counts: dict[str, int] = defaultdict(int)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                counts[name] += 1
                yield name if counts[name] == 1 else f"{name} {counts[name]}", callback


def _arguments_of(callback: Any) -> dict[str, Any]:
    return dict(callback.state().get("args", {}))


def _assign(callback: Any, name: str, value: Any) -> None:
    current = getattr(callback, name, None)
    if isinstance(current, dict) and isinstance(value, dict):
        # It may be a `defaultdict` or a `Counter`, and must stay one.
        value, entries = copy.copy(current), value
        value.clear()
        value.update(entries)
    setattr(callback, name, value)


def _to_json(value: Any) -> Any:
    """Plain JSON would turn tuples into lists, and the keys of a dictionary into text."""
    if isinstance(value, dict):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _to_json(list(value))}
    return [_to_json(item) for item in value] if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "dict" in value:
        return {_from_json(key): _from_json(item) for key, item in value["dict"]}
    if isinstance(value, dict):
        return tuple(_from_json(value["tuple"]))
    return [_from_json(item) for item in value] if isinstance(value, list) else value
