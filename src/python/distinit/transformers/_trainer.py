"""The class that users see."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import transformers
from accelerate.utils import parse_flag_from_env

from distinit._collectives import broadcast_object
from distinit._errors import bad_input
from distinit._patching import replaced, require_attributes
from distinit.torch._loader import StepLoader, require_micro_batches
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported
from distinit.transformers._accelerate import (
    join_job,
    plain_loader,
    seen_as_job_of,
    seen_as_only_rank,
)
from distinit.transformers._evaluation import SharedEvaluation
from distinit.transformers._loop import Loop, accumulating

_SHARDS = "it splits the model or the optimizer by the number of ranks"

# Our Trainer overrides these, which has no effect once Transformers stops calling them.
require_attributes(
    transformers.Trainer,
    "_inner_training_loop",
    "_load_best_model",
    "_load_rng_state",
    "_save_checkpoint",
    "_save_rng_state",
    "create_accelerator_and_postprocess",
    "get_total_train_batch_size",
)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the same bits on any number of ranks.

    A step is `micro_batches` batches of `per_device_train_batch_size`, which the ranks share. The
    default is `gradient_accumulation_steps`, which then counts the batches of all ranks together.
    """

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *arguments: Any,
        micro_batches: int | None = None,
        **options: Any,
    ) -> None:
        args = args or transformers.TrainingArguments(output_dir="tmp_trainer")
        self._dist = join_job(args)
        _refuse_unsupported(args, model)
        with seen_as_job_of(1):
            super().__init__(model, args, *arguments, **options)
        self._given_micro_batches = micro_batches
        self._calls = itertools.count()
        self.micro_batches = _micro_batches_of(args, micro_batches)
        self._loop: Loop | None = None
        self._persistent_steps: dict[object, StepLoader] = {}
        # Evaluation may come first, and a new head's weights may not have been seeded.
        broadcast_parameters(self._dist, self.model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Subclasses make loaders of their own, and none of them must be sharded.
        accelerator = self.accelerator
        accelerator.prepare_data_loader = seen_as_job_of(1)(accelerator.prepare_data_loader)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return int(self._train_batch_size * self.micro_batches)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._alone():
            return super().evaluate(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        with self._alone():
            return super().predict(*arguments, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        steps = self._steps_of(dataloader)
        # Within a training, random masks are the same each time. Separate calls draw anew.
        steps.set_epoch(0 if self.is_in_train else next(self._calls))
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        with self._alone():
            output = super().evaluation_loop(
                SharedEvaluation(self, steps, **options),
                description,
                metric_key_prefix=metric_key_prefix,
                **options,
            )
        self.callback_handler.eval_dataloader = dataloader
        return output

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Trainer's code, a subclass's too, sees a job of one. Callbacks see the real one."""
        getters = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
        unsharded = {name: seen_as_only_rank()(getattr(self, name)) for name in getters}
        handler = self.callback_handler
        with (
            seen_as_job_of(1),
            replaced(self, **unsharded),
            replaced(handler, call_event=seen_as_job_of(self._dist.size)(handler.call_event)),
        ):
            yield

    def _steps_of(self, dataloader: Any) -> StepLoader:
        loader = plain_loader(dataloader)
        steps = self._persistent_steps.get(loader)
        if steps is None:
            steps = StepLoader(self._dist, loader, self._dist.size, seed=self.args.seed)
            if loader.persistent_workers:
                self._persistent_steps[loader] = steps
        return steps

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        _refuse_unsupported(self.args, self.model)
        self.micro_batches = _micro_batches_of(self.args, self._given_micro_batches)
        with self._alone():
            loop = Loop(self, self._dist, options["resume_from_checkpoint"])
            with loop.in_place(), replaced(self, _loop=loop):
                return super()._inner_training_loop(*arguments, **options)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        # Hosts may not share the disk that rank 0 saved to.
        broadcast_parameters(self._dist, self.model)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with seen_as_job_of(1), accumulating(self):
            super()._save_checkpoint(*arguments, **options)
        # The others look for the folder before rank 0 has made it.
        best = broadcast_object(self._dist, self.state.best_model_checkpoint, name="checkpoint")
        self.state.best_model_checkpoint = best

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)
            if self._loop is not None:
                self._loop.save(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Every step seeds the generators anew."""


def _micro_batches_of(args: transformers.TrainingArguments, given: int | None) -> int:
    accumulated = int(args.gradient_accumulation_steps)
    count = accumulated if given is None else given
    require_micro_batches(count)
    if accumulated not in (1, count):
        raise bad_input(
            f"micro_batches={count} contradicts gradient_accumulation_steps={accumulated}; a step"
            " has micro_batches batches on all ranks together, so leave the other out"
        )
    return count


def _refuse_unsupported(args: transformers.TrainingArguments, model: Any) -> None:
    optimizer = getattr(args.optim, "value", args.optim)
    for is_used, feature, reason in (
        (args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"), "DeepSpeed", _SHARDS),
        (args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"), "FSDP", _SHARDS),
        (parse_flag_from_env("ACCELERATE_USE_MEGATRON_LM"), "Megatron-LM", _SHARDS),
        (args.parallelism_config, "parallelism_config", _SHARDS),
        (
            getattr(model, "is_distributed_loading_by_transformers", False)
            or (getattr(model, "tp_size", None) or 1) > 1,
            "a model that was loaded with tensor parallelism or FSDP",
            _SHARDS,
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size",
            "the batch would depend on each rank's free memory; set per_device_train_batch_size",
        ),
        (
            args.train_sampling_strategy == "batch_rebalance",
            'train_sampling_strategy="batch_rebalance"',
            'it forms batches by the number of ranks; use "group_by_length"',
        ),
        (
            optimizer.endswith(("lomo", "layerwise")),
            f'optim="{optimizer}"',
            "it updates weights during the backward pass, before the sum; choose another",
        ),
        (
            args.accelerator_config.split_batches,
            "split_batches",
            "ranks share whole micro-batches; lower the batch size and raise micro_batches",
        ),
        (
            args.enable_jit_checkpoint,
            "enable_jit_checkpoint",
            "ranks may see the signal at different steps; leave it off, since distinit saves then",
        ),
    ):
        if is_used:
            raise unsupported(feature, reason)
