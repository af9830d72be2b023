"""The public `Trainer`. It overrides a few entry points, and keeps its state in an `_Adapter`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from accelerate.utils import parse_flag_from_env

from distinit._core import Context
from distinit._patching import replaced
from distinit.accelerate._state import (
    WHY_NO_SHARDING,
    plain_loader,
    seen_as_job_of,
    seen_as_only_rank,
)
from distinit.torch._dealing import effective_max_ranks
from distinit.torch._loader import StepLoader
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import micro_batches_of, unsupported
from distinit.transformers._additions import Additions
from distinit.transformers._arguments import join_job
from distinit.transformers._evaluation import SharedEvaluation
from distinit.transformers._internals import require_trainer_methods
from distinit.transformers._loading import Loading
from distinit.transformers._loop import Loop
from distinit.transformers._merged import MergedAttributes
from distinit.transformers._sharding import Sharding

_WHY_NO_SHARDING = f"{WHY_NO_SHARDING}, by fsdp=True"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the same bits on any number of ranks.

    A step is `micro_batches` batches of `per_device_train_batch_size`, which the ranks share. The
    default is `gradient_accumulation_steps`, which then counts the batches of all ranks together.
    `max_ranks` is that of `distinit.torch.GradientSum`.
    With `fsdp=True` in the arguments, FSDP2 shards the model. `train` also takes
    `resume_from_checkpoint="auto"`, which starts afresh if there is no usable checkpoint. The
    other arguments are those of
    `transformers.Trainer`, or of the other class that it is combined with.
    """

    merged_attributes: tuple[str, ...] = ()
    """A subclass names here the attributes to which its micro-batches append or add, such as
    metrics. After a step or an evaluation they hold the values of all ranks' micro-batches, in
    order. Checkpoints save them."""

    def __init__(
        self,
        *arguments: Any,
        micro_batches: int | None = None,
        max_ranks: int | None = None,
        **options: Any,
    ) -> None:
        # All state is in this one attribute, so that it cannot clash with a subclass's names.
        self._distinit = _Adapter(self)
        with self._distinit.construction:
            super().__init__(*arguments, **options)
        self._distinit.choose_micro_batches(micro_batches, max_ranks)
        # Evaluation may come first, and a new head's weights may not have been seeded.
        if not self._distinit.sharding.is_wanted:
            broadcast_parameters(self._distinit.dist, self.model)

    def __init_subclass__(cls, **options: Any) -> None:
        """Not part of the public API."""
        super().__init_subclass__(**options)
        first = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if not issubclass(first, Trainer):
            # Another Trainer comes before this one among the bases.
            cls.__init__ = _taking_micro_batches(vars(first)["__init__"])  # type: ignore[method-assign]

    def create_accelerator_and_postprocess(self) -> None:
        self._distinit.join_job()
        with self._distinit.sharding.hidden():
            super().create_accelerator_and_postprocess()
        if self._distinit.sharding.is_wanted:
            self.accelerator.device_placement = False
        # Subclasses make loaders of their own, and none of them must be sharded.
        accelerator = self.accelerator
        accelerator.prepare_data_loader = seen_as_job_of(1)(accelerator.prepare_data_loader)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return int(self._train_batch_size * self.micro_batches)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        adapter, handler = self._distinit, self.callback_handler
        begin = functools.partial(adapter.require_own_loop, handler.on_train_begin)
        with adapter.loading.in_place(), replaced(handler, on_train_begin=begin):
            if resume_from_checkpoint == "auto":
                resume_from_checkpoint = adapter.loading.find_automatically()
            return super().train(resume_from_checkpoint, *arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._distinit.alone():
            return super().evaluate(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        with self._distinit.alone():
            return super().predict(*arguments, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # `push_to_hub` makes an internal call too, without a folder.
        is_checkpoint = _internal_call and output_dir is not None
        with self._distinit.sharding.saving_whole_model(is_checkpoint=is_checkpoint):
            super().save_model(output_dir, _internal_call)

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
        self._distinit.sharding.apply()
        steps = self._distinit.evaluation_steps(dataloader)
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        with self._distinit.alone():
            output = super().evaluation_loop(
                SharedEvaluation(self, steps, self._distinit.additions.merged, **options),
                description,
                metric_key_prefix=metric_key_prefix,
                **options,
            )
        self.callback_handler.eval_dataloader = dataloader
        return output

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        with self._distinit.own_loop(options["resume_from_checkpoint"]):
            return super()._inner_training_loop(*arguments, **options)


class _Adapter:
    """All that distinit keeps for one Trainer.

    It joins the job during the constructor, makes a `Loop` for each call of `train()`, and makes
    the `StepLoader`s of evaluations.
    """

    additions: Additions
    dist: Context
    loading: Loading
    sharding: Sharding

    def __init__(self, trainer: Trainer) -> None:
        require_trainer_methods()
        # The patches that last until the Trainer's constructor returns.
        self.construction = contextlib.ExitStack()
        self._trainer = trainer
        self._given_micro_batches: int | None = None
        self._given_max_ranks: int | None = None
        self._loop: Loop | None = None
        self._evaluations = itertools.count()
        self._persistent_steps: dict[tuple[object, int], StepLoader] = {}

    def join_job(self) -> None:
        """Starts distinit. The constructor calls this as soon as the Trainer has its arguments."""
        if hasattr(self, "dist"):
            return
        trainer = self._trainer
        self.dist = join_job(trainer.args)
        _refuse_unsupported(trainer.args, trainer.model)
        self.additions = Additions(MergedAttributes(trainer, self.dist))
        self.sharding = Sharding(trainer, self.dist)
        self.loading = Loading(trainer, self.dist, self.sharding)
        self.construction.enter_context(self.sharding.hidden())
        self.construction.enter_context(seen_as_job_of(1))

    def choose_micro_batches(self, given: int | None, max_ranks: int | None) -> None:
        self._given_micro_batches = given
        self._trainer.micro_batches = micro_batches_of(
            given, self._trainer.args.gradient_accumulation_steps
        )
        self._given_max_ranks = max_ranks
        self._trainer.max_ranks = effective_max_ranks(max_ranks, self._trainer.micro_batches)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Trainer's code, a subclass's too, sees a job of one. Callbacks see the real one."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        getters = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
        unsharded = {name: seen_as_only_rank()(getattr(trainer, name)) for name in getters}
        with (
            seen_as_job_of(1),
            replaced(trainer, **unsharded),
            replaced(handler, call_event=seen_as_job_of(self.dist.size)(handler.call_event)),
        ):
            yield

    @contextlib.contextmanager
    def own_loop(self, checkpoint: str | None) -> Iterator[None]:
        trainer = self._trainer
        _refuse_unsupported(trainer.args, trainer.model)
        self.choose_micro_batches(self._given_micro_batches, self._given_max_ranks)
        self.sharding.apply()
        self.loading.baseline.note_model(trainer.model)
        create = functools.partial(self.sharding.create_optimizer, trainer.create_optimizer)
        with self.alone(), replaced(trainer, create_optimizer=create):
            resumed = self.loading.open(checkpoint)
            loop = Loop(trainer, self.dist, self.loading.baseline, self.additions, resumed)
            with loop.in_place(), replaced(self, _loop=loop):
                yield

    def require_own_loop(self, begin: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wraps `on_train_begin`, to refuse a subclass whose loop has bypassed ours."""
        if self._loop is None:
            raise unsupported(
                f"the training loop of {type(self._trainer).__name__}",
                "it replaces _inner_training_loop and never calls distinit's; call super() there,"
                " or put distinit's Trainer first among the bases",
            )
        return begin(*arguments, **options)

    def evaluation_steps(self, dataloader: Any) -> StepLoader:
        loader = plain_loader(dataloader)
        seed = self._trainer.args.seed if self._loop is None else self._loop.seed
        steps = self._persistent_steps.get((loader, seed))
        if steps is None:
            steps = StepLoader(self.dist, loader, self.dist.size, seed=seed)
            if loader.persistent_workers:
                self._persistent_steps[loader, seed] = steps
        # Within a training, random masks are the same each time. Separate calls draw anew.
        steps.set_epoch(0 if self._trainer.is_in_train else next(self._evaluations))
        return steps


def _taking_micro_batches(construct: Callable[..., None]) -> Callable[..., None]:
    """Adds the keywords `micro_batches` and `max_ranks` to another Trainer's constructor."""

    @functools.wraps(construct)
    def construct_and_choose(
        self: Trainer,
        *arguments: Any,
        micro_batches: int | None = None,
        max_ranks: int | None = None,
        **options: Any,
    ) -> None:
        construct(self, *arguments, **options)
        self._distinit.choose_micro_batches(micro_batches, max_ranks)

    return construct_and_choose


def _refuse_unsupported(args: transformers.TrainingArguments, model: Any) -> None:
    optimizer = getattr(args.optim, "value", args.optim)
    for is_used, feature, reason in (
        (
            args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"),
            "DeepSpeed",
            _WHY_NO_SHARDING,
        ),
        (parse_flag_from_env("ACCELERATE_USE_MEGATRON_LM"), "Megatron-LM", _WHY_NO_SHARDING),
        (args.parallelism_config, "parallelism_config", _WHY_NO_SHARDING),
        (
            getattr(model, "is_distributed_loading_by_transformers", False)
            or (getattr(model, "tp_size", None) or 1) > 1,
            "a model that was loaded with tensor parallelism or FSDP",
            _WHY_NO_SHARDING,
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
