"""Group relative policy optimization."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
import trl

from distinit._core import has_exec_ended_mpi
from distinit._errors import bad_input
from distinit._patching import replaced, require_attributes, wrap
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported
from distinit.transformers._changes import plain
from distinit.trl._base import TRLTrainer
from distinit.trl._generation import MICRO_BATCH_NUMBER, Generation, keeping_all_advantages

_WHY_NO_ENGINE = "its results depend on how it batches the requests; leave it off"
_WHY_NO_CALLS = "distinit cannot repeat what it does outside the model; use TRL's own trainer"
# The arguments that are refused, each with the reason.
_REFUSED_SETTINGS = {
    "use_vllm": _WHY_NO_ENGINE,
    "use_transformers_continuous_batching": _WHY_NO_ENGINE,
    "use_adaptive_entropy": "it would count one rank's micro-batches; use a fixed entropy_coef",
}
_REFUSED_PARTS = dict.fromkeys(("tools", "environment_factories", "rollout_func"), _WHY_NO_CALLS)


class GRPOTrainer(TRLTrainer, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with the same bits and the same logs on any number of ranks.

    `gradient_accumulation_steps`, `steps_per_generation` and `generation_batch_size` count for all
    ranks together. Each prompt's group of completions is generated and scored on one rank, with
    random numbers that follow from the prompt's position. `max_ranks` is that of
    `distinit.transformers.Trainer`.
    """

    merged_attributes = ("_logs",)
    _ARGUMENTS_IN_MANIFEST = (
        "beta",
        "loss_type",
        "max_completion_length",
        "num_generations",
        "num_iterations",
        "pad_to_multiple_of",
        "shuffle_dataset",
        "steps_per_generation",
        "sync_ref_model",
        "temperature",
        "top_k",
        "top_p",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # TRL has just seeded each rank differently.
        transformers.set_seed(self.args.seed)
        self._refuse_unsupported_parts()
        # Lists can be merged, and TRL's deques cannot.
        self._logs: dict[str, Any] = {
            name: defaultdict(list) if isinstance(entry, dict) else []
            for name, entry in vars(self)["_logs"].items()
        }
        adapter = self._distinit
        for function in self.reward_funcs:
            if isinstance(function, torch.nn.Module):
                broadcast_parameters(adapter.dist, function)
        generation = Generation(self, adapter.dist)
        adapter.additions.around_step = generation.around_step
        adapter.additions.saved["generation"] = generation
        adapter.additions.batch_size = self.args.per_device_train_batch_size

    def create_accelerator_and_postprocess(self) -> None:
        # This is the first hook that has the arguments, and it runs before vLLM would start.
        for name, reason in _REFUSED_SETTINGS.items():
            if getattr(self.args, name):
                raise unsupported(name, reason)
        super().create_accelerator_and_postprocess()

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        # TRL's method only counts and times this rank's micro-batches. `Generation` does that.
        with replaced(self, _step=inputs.pop(MICRO_BATCH_NUMBER)):
            return super(trl.GRPOTrainer, self).training_step(model, inputs, *arguments, **options)

    def log(self, *arguments: Any, **options: Any) -> None:
        self._shorten_table()
        super().log(*arguments, **options)

    def _shorten_table(self) -> None:
        """Keeps the latest generation batch in the table of completions, as TRL's deques do."""
        for entry in self._logs.values():
            for column in entry.values() if isinstance(entry, dict) else [entry]:
                del column[: -self.args.generation_batch_size]

    def _log_completion_extra(self, column: str, values: Any) -> None:
        super()._log_completion_extra(column, list(map(_storable, values)))

    def _prepare_inputs(self, inputs: Any) -> Any:
        if self.model.training:
            # `Generation` has made them before the step's micro-batches.
            return inputs
        # One rank has the whole batch of an evaluation.
        with keeping_all_advantages():
            return super()._prepare_inputs(inputs)

    def _refuse_unsupported_parts(self) -> None:
        args = self.args
        require_attributes(self, "_is_vlm", *_REFUSED_PARTS)
        for name, reason in _REFUSED_PARTS.items():
            if getattr(self, name):
                raise unsupported(f"GRPO with {name.replace('factories', 'factory')}", reason)
        if self._is_vlm:
            raise unsupported("GRPO with images", "pass a tokenizer as processing_class")
        bases = type(self).__mro__
        for base in bases[bases.index(GRPOTrainer) + 1 : bases.index(trl.GRPOTrainer)]:
            if overridden := vars(base).keys() & {"training_step", "_prepare_inputs"}:
                raise unsupported(
                    f"{base.__name__}.{min(overridden)}",
                    "distinit's GRPOTrainer would bypass it; derive that class from ours",
                )
        if self.micro_batches != args.gradient_accumulation_steps:
            raise bad_input(
                f"GRPOTrainer cannot take micro_batches={self.micro_batches}, since GRPOConfig has"
                " sized its batches already; pass that number there, as gradient_accumulation_steps"
            )
        if not _is_sized_for(args, devices=1):
            raise bad_input(
                f"this GRPOConfig has generation_batch_size={args.generation_batch_size}, which"
                " follows from the number of ranks; import distinit.trl before you make it"
            )


def size_batches_for_one_device() -> None:
    """Makes `GRPOConfig` derive and check its batch sizes as it does in a job of one device."""

    def post_init(stock: Callable[..., None], config: trl.GRPOConfig) -> None:
        # Only the stock trainer can run under `distinit exec --torch`.
        size = transformers.TrainingArguments.world_size if has_exec_ended_mpi() else 1
        with replaced(transformers.TrainingArguments, world_size=size):
            stock(config)

    def construct(stock: Callable[..., None], trainer: Any, *rest: Any, **options: Any) -> None:
        stock(trainer, *rest, **options)
        if not isinstance(trainer, GRPOTrainer) and not _is_sized_for(
            trainer.args, trainer.args.world_size
        ):
            raise bad_input(
                f"{type(trainer).__name__} cannot use a GRPOConfig that distinit.trl has sized;"
                " use GRPOTrainer from distinit.trl, or do not import that module"
            )

    wrap(trl.GRPOConfig, "__post_init__", post_init)
    wrap(trl.GRPOTrainer, "__init__", construct)


def _storable(value: Any) -> Any:
    """A checkpoint holds the table of completions, so any other object becomes its text."""
    try:
        return plain(value)
    except ValueError:
        return str(value)


def _is_sized_for(args: trl.GRPOConfig, devices: int) -> bool:
    rows = args.per_device_train_batch_size * args.steps_per_generation * devices
    return bool(args.generation_batch_size == rows)
