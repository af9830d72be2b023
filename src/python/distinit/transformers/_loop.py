"""Trainer's own loop runs, and takes each of our steps for one batch."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from transformers.trainer_utils import has_length

from distinit._core import Context
from distinit._errors import bad_input
from distinit._frameworks import generators_kept
from distinit._patching import replaced
from distinit.torch._loader import Step, StepLoader
from distinit.torch._training import Training, gather, seed_between_micro_batches
from distinit.transformers._accelerate import plain_loader, seen_as_job_of

_STATE_FILE = "distinit_state.json"


class Loop:
    """One call of `train()`. It is also the `DataLoader` that Trainer iterates over."""

    def __init__(
        self, trainer: transformers.Trainer, dist: Context, micro_batches: int, resumed: str | None
    ) -> None:
        self._trainer = trainer
        self._dist = dist
        self._micro_batches = micro_batches
        # These may be a subclass's, and each still sees one micro-batch.
        self._get_batch_samples = trainer.get_batch_samples
        self._training_step = trainer.training_step
        self._count_operations = trainer.floating_point_ops
        self._count_tokens = trainer._track_num_input_tokens
        self._call_event = trainer.callback_handler.call_event

        # The sampler takes its seed from PyTorch's generator, which an earlier step has reseeded.
        with seen_as_job_of(1), self._accumulating(), generators_kept():
            transformers.set_seed(trainer.args.seed)
            self._loader = trainer.get_train_dataloader()
        loader = plain_loader(self._loader)
        self._steps = StepLoader(dist, loader, micro_batches, seed=trainer.args.seed)
        self.dataset = loader.dataset
        self._has_state = resumed is not None and self._load(Path(resumed, _STATE_FILE))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with (
            seen_as_job_of(1),
            replaced(self._trainer.args, gradient_accumulation_steps=1),
            replaced(self._trainer.callback_handler, call_event=self._on_event),
            replaced(
                self._trainer,
                get_train_dataloader=lambda: self,
                get_resumed_dataloader=lambda *_: self,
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
        Path(folder, _STATE_FILE).write_text(json.dumps(self._steps.state_dict(), indent=2) + "\n")

    def _load(self, file: Path) -> bool:
        """The stock Trainer's checkpoints have no such file."""
        if not file.exists():
            return False
        try:
            state = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise bad_input(
                f"{file} is damaged ({error}); delete it to resume by the step number alone"
            ) from error
        self._steps.load_state_dict(state)
        return True

    def _begin(self) -> None:
        trainer = self._trainer
        self._training = Training(self._dist, trainer.model, self._micro_batches)
        trainer.callback_handler.train_dataloader = self._loader
        done = trainer.state.global_step
        if has_length(self):
            epoch, step = divmod(done, max(len(self), 1))
        else:
            # Trainer cannot tell how often a stream has ended.
            epoch, step = self._steps._reached if self._has_state else (0, done)
        self._steps._seek(epoch, 0 if trainer.args.ignore_data_skip else step)

    def _on_event(self, event: str, *arguments: Any, **options: Any) -> Any:
        if event == "on_train_begin":
            self._begin()
        with seen_as_job_of(self._dist.size), self._accumulating():
            control = self._call_event(event, *arguments, **options)
        if event == "on_optimizer_step":
            self._training.audit(self._trainer.state.global_step)
        return control

    def _next_step(
        self, steps: Iterator[Step], _count: int, device: torch.device
    ) -> tuple[list[Step], torch.Tensor | None]:
        """Also returns the number of tokens in the whole step, if the loss is scaled by it."""
        step = next(steps, None)
        if step is None:
            return [], None
        own = []
        for leaf, batch in zip(step._batches, step.for_evaluation(), strict=True):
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

        def compute(leaf: int, batch: Any) -> tuple[torch.Tensor, tuple[float, int]]:
            batch = send_to_device(batch, trainer.args.device)
            loss = self._training_step(model, batch, tokens)
            with replaced(state, num_input_tokens_seen=0):
                self._count_tokens(batch)
                work = float(self._count_operations(batch)), state.num_input_tokens_seen
            if leaf < step.size - 1:
                self._call_event("on_substep_end", trainer.args, state, trainer.control)
            return loss, work

        # A rank without a micro-batch does not reach the lines of training_step that do this.
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        trainer.current_gradient_accumulation_steps = step.size
        with self._accumulating():
            losses, work = self._training.run(step, state.global_step, compute)
        trainer.current_flos += sum(operations for operations, _ in work)
        state.num_input_tokens_seen += sum(seen for _, seen in work)
        return torch.tensor(sum(losses), device=trainer.args.device)

    def _accumulating(self) -> contextlib.AbstractContextManager[None]:
        """The user's code sees the arguments of one device that computes every micro-batch."""
        return replaced(self._trainer.args, gradient_accumulation_steps=self._micro_batches)
