"""Trainer's own loop runs, and takes each of our steps for one batch."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from distinit import _stopping
from distinit._core import Context
from distinit._errors import bad_input
from distinit._frameworks import generators_kept
from distinit._patching import replaced, require_attributes
from distinit.torch import _manifest
from distinit.torch._loader import Step, StepLoader, require_state
from distinit.torch._training import (
    Training,
    announce,
    gather,
    seed_between_micro_batches,
    seed_epoch,
)
from distinit.transformers._accelerate import plain_loader, without_collectives

_STATE_FILE = "distinit_state.json"


def accumulating(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """The user's code sees the arguments of one device that computes every micro-batch."""
    return replaced(trainer.args, gradient_accumulation_steps=trainer.micro_batches)


class Loop:
    """One call of `train()`. It is also the `DataLoader` that Trainer iterates over."""

    def __init__(self, trainer: transformers.Trainer, dist: Context, resumed: str | None) -> None:
        self._trainer = trainer
        self._dist = dist
        require_attributes(trainer, "_track_num_input_tokens", "_init_training_state")
        # These may be a subclass's, and each still sees one micro-batch.
        self._get_batch_samples = trainer.get_batch_samples
        self._training_step = trainer.training_step
        self._count_operations = trainer.floating_point_ops
        self._count_tokens = trainer._track_num_input_tokens
        self._init_state = trainer._init_training_state
        self._call_event = trainer.callback_handler.call_event

        self._saved = _read_state(Path(resumed, _STATE_FILE)) if resumed else None
        self._seed = self._saved["seed"] if self._saved else trainer.args.seed
        # The sampler takes its seed from PyTorch's generator, which an earlier step has reseeded.
        with accumulating(trainer), generators_kept():
            transformers.set_seed(self._seed)
            self._loader = trainer.get_train_dataloader()
        loader = plain_loader(self._loader)
        self._steps = StepLoader(dist, loader, trainer.micro_batches, seed=self._seed)
        self.dataset = loader.dataset
        self._is_stopping = False

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with (
            _stopping.signals_caught(self._dist),
            replaced(self._trainer.args, gradient_accumulation_steps=1),
            replaced(self._trainer.callback_handler, call_event=self._on_event),
            replaced(
                self._trainer,
                get_train_dataloader=lambda: self,
                get_resumed_dataloader=lambda *_: self,
                _init_training_state=self._resume,
                get_batch_samples=self._next_step,
                training_step=self._run_step,
                floating_point_ops=lambda _: 0,
                _track_num_input_tokens=lambda _: None,
            ),
        ):
            yield

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def save(self, folder: str) -> None:
        state = {**self._steps.state_dict(), _manifest.KEY: _manifest.manifest_of(self._steps)}
        if self._trainer.control.should_epoch_stop:
            state.update(epoch=self._steps.epoch, step=0)
        Path(folder, _STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")

    def _resume(self, *arguments: Any) -> tuple[int, int]:
        """Trainer's own division is wrong for a stream, and after an epoch that was cut short."""
        epoch, step = self._init_state(*arguments)
        if self._saved is not None:
            _manifest.require_same_settings(self._dist, self._saved, self._steps)
            self._steps.load_state_dict(self._saved)
            epoch, step = self._saved["epoch"], self._saved["step"]
        place = epoch, 0 if self._trainer.args.ignore_data_skip else step
        self._steps._seek(*place)
        return place

    def _on_event(self, event: str, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if event == "on_train_begin":
            self._training = Training(self._dist, trainer.model, trainer.micro_batches)
            trainer.callback_handler.train_dataloader = self._loader
            announce(self._dist, self._steps)
        elif event == "on_epoch_begin":
            seed_epoch(self._dist, self._seed, self._steps.epoch)
        with accumulating(trainer):
            control = self._call_event(event, *arguments, **options)
        if event == "on_optimizer_step":
            self._training.audit(trainer.state.global_step)
        elif event == "on_step_end" and _stopping.should_stop(self._dist):
            # A resumed run would skip what ends an epoch, so that comes first, and one more step.
            is_epochs_last = control.should_epoch_stop or self._steps.state_dict()["step"] == 0
            self._is_stopping = not (is_epochs_last or control.should_training_stop)
            control.should_save = True
            trainer.args.save_only_model = False
        elif event == "on_save" and self._is_stopping:
            folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
            _stopping.exit_after_saving(
                self._dist, f"train(resume_from_checkpoint={str(folder)!r})"
            )
        return control

    def _next_step(
        self, steps: Iterator[Step], _count: int, device: torch.device
    ) -> tuple[list[Step], torch.Tensor | None]:
        """Also returns the number of tokens in the whole step, if the loss is scaled by it."""
        step = next(steps, None)
        if step is None:
            return [], None
        own = []
        for leaf, batch in step._by_leaf():
            [step._batches[leaf]], count = self._get_batch_samples(iter([batch]), 1, device)
            own.append(None if count is None else float(count))
        counts = gather(self._dist, own, "token counts")
        seed_between_micro_batches(step)
        if None in counts:
            return [step], None
        return [step], torch.tensor(sum(filter(None, counts), 0.0), device=device)

    def _run_step(self, model: torch.nn.Module, step: Step, tokens: Any) -> torch.Tensor:
        trainer = self._trainer
        state = trainer.state

        def compute(leaf: int, batch: Any) -> tuple[torch.Tensor, tuple[Any, ...]]:
            batch = send_to_device(batch, trainer.args.device)
            with without_collectives():
                loss = self._training_step(model, batch, tokens)
            with replaced(state, num_input_tokens_seen=0):
                self._count_tokens(batch)
                work = float(self._count_operations(batch)), state.num_input_tokens_seen
            if leaf < step.size - 1:
                # Not through the handler of the moment, which shows callbacks the whole job.
                handler = trainer.callback_handler
                type(handler).call_event(
                    handler, "on_substep_end", trainer.args, state, trainer.control
                )
            return loss, (*work, [flag for flag, is_set in vars(trainer.control).items() if is_set])

        # A rank without a micro-batch does not reach the lines of training_step that do this.
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        trainer.current_gradient_accumulation_steps = step.size
        with accumulating(trainer):
            losses, results = self._training.run(step, state.global_step, compute)
        for operations, seen, flags in results:
            trainer.current_flos += operations
            state.num_input_tokens_seen += seen
            vars(trainer.control).update(dict.fromkeys(flags, True))
        return torch.tensor(sum(losses), device=trainer.args.device)


def _read_state(file: Path) -> Any:
    """The stock Trainer's checkpoints have no such file."""
    if not file.exists():
        return None
    try:
        state = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise bad_input(
            f"{file} is damaged ({error}); delete it to resume by the step number alone"
        ) from error
    require_state(state)
    return state
