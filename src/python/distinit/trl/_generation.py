"""The phase of a GRPO step that generates and scores completions, before its micro-batches.

Every rank runs TRL's code on the whole generation batch, as one device would. The three parts that
run a model or the user's code are divided among the ranks: generation and scoring by prompt, and
log probabilities by TRL's own batches. So all ranks get the same completions, advantages and logs.

TRL's loader repeats each generation batch once for every micro-batch that trains on a part of it.
"""

import contextlib
import functools
import itertools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import trl
from accelerate import Accelerator
from accelerate.utils import send_to_device

from distinit._core import Context
from distinit._patching import replaced
from distinit._random import RandomStream
from distinit.torch._host_copies import EndOfCopies
from distinit.torch._loader import Step
from distinit.torch._rank import all_generators_kept, seed_all_generators
from distinit.torch._training import gather
from distinit.trl._inference import map_over_ranks

# The key under which a micro-batch carries what TRL counts in `_step`.
MICRO_BATCH_NUMBER = "distinit_micro_batch"


def keeping_all_advantages() -> contextlib.AbstractContextManager[None]:
    """TRL would take one device's slice of them, by the index that this replaces."""
    return replaced(Accelerator, process_index=0)


class Generation:
    """Turns the prompts of each step into its micro-batches. Checkpoints hold what is left over."""

    def __init__(self, trainer: trl.GRPOTrainer, dist: Context) -> None:
        self._trainer = trainer
        self._dist = dist
        # The micro-batches of the latest generation batch, while later steps need them.
        self._parts: list[dict[str, Any]] = []
        # The epoch and the position of the micro-batch that would go on with those.
        self._next: tuple[int, int] | None = None

    @contextlib.contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        """Collective. Replaces the step's batches, and logs its time as TRL does."""
        started, args = time.perf_counter(), self._trainer.args
        uses = args.steps_per_generation * args.num_iterations
        positions = [step._position(leaf) for leaf in range(step.size)]
        generating = {leaf for leaf, position in enumerate(positions) if position % uses == 0}
        if self._next != (step.epoch, positions[0]):
            # The checkpoint of a resumed run may be one of TRL's, which has no completions.
            generating.add(0)
        own = {leaf: rows for leaf, rows in step._batches.items() if leaf in generating}
        batches = iter(gather(self._dist, own, "the prompts") if generating else ())
        for leaf, position in enumerate(positions):
            if leaf in generating:
                phase = _Phase(self._trainer, self._dist, step, position - position % uses)
                self._parts = phase.run(next(batches))
            if leaf in step._batches:
                number = self._trainer.state.global_step * args.gradient_accumulation_steps + leaf
                part = self._parts[position % args.steps_per_generation]
                step._batches[leaf] = {**part, MICRO_BATCH_NUMBER: number}
        self._next = step.epoch, positions[-1] + 1
        if self._next[1] % uses == 0:
            self._parts, self._next = [], None
        self._trainer._shorten_table()
        yield
        self._trainer._metrics["train"]["step_time"].append(time.perf_counter() - started)

    def state_dict(self) -> dict[str, Any]:
        return {"next": self._next, "parts": self._parts} if self._parts else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next = state["next"]
        self._parts = send_to_device(state["parts"], self._trainer.args.device)


class _Phase:
    """The work on one generation batch, whose first micro-batch has `position` in its epoch."""

    def __init__(self, trainer: trl.GRPOTrainer, dist: Context, step: Step, position: int) -> None:
        self._trainer = trainer
        self._dist = dist
        self._plan = step._plan
        self._position = position
        # Counts the calls for log probabilities, of which each has its own random numbers.
        self._passes = itertools.count()

    def run(self, rows: list[Any]) -> list[dict[str, Any]]:
        """Collective. Returns one batch for each of `steps_per_generation` micro-batches."""
        trainer = self._trainer
        divided = {
            name: functools.partial(method, getattr(trainer, name))
            for name, method in (
                ("_generate_single_turn", self._generate),
                ("_calculate_rewards", self._score),
                ("_get_per_token_logps_and_entropies", self._log_probabilities),
            )
        }
        with (
            all_generators_kept(self._dist),
            replaced(trainer, **divided, _step=self._position, _buffered_inputs=[]),
            keeping_all_advantages(),
        ):
            seed_all_generators(self._dist, self._plan.stream("GRPO/batch", self._position))
            trl.GRPOTrainer._prepare_inputs(trainer, rows)
            return list(trainer._buffered_inputs)

    def _generate(
        self, stock: Callable[..., Any], prompts: list[Any], images: None, group_size: int
    ) -> tuple[list[Any], None, None]:
        def generate(rows: slice) -> Any:
            return stock(prompts[rows], images, group_size)[0]

        groups = self._map("completions", generate, len(prompts), group_size, [self._trainer.model])
        return list(itertools.chain.from_iterable(groups)), None, None

    def _score(self, stock: Callable[..., Any], *columns: list[Any]) -> torch.Tensor:
        trainer = self._trainer

        def score(rows: slice) -> Any:
            metrics: dict[str, list[Any]] = defaultdict(list)
            extras: dict[str, list[Any]] = defaultdict(list)
            with replaced(trainer, _pending_metrics=metrics, _pending_extra_logs=extras):
                return stock(*(column[rows] for column in columns)), dict(metrics), dict(extras)

        models = [model for model in trainer.reward_funcs if isinstance(model, torch.nn.Module)]
        groups = self._map("rewards", score, len(columns[0]), trainer.num_generations, models)
        # These are what the reward functions have passed to `log_metric` and `log_extra`.
        extra_columns = dict.fromkeys(name for _, _, extras in groups for name in extras)
        for rewards, metrics, extras in groups:
            for name, values in metrics.items():
                trainer._pending_metrics[name] += values
            for name in extra_columns:
                trainer._pending_extra_logs[name] += extras.get(name, [None] * len(rewards))
        return torch.cat([rewards for rewards, _, _ in groups])

    def _log_probabilities(
        self,
        stock: Callable[..., Any],
        model: torch.nn.Module,
        tokens: torch.Tensor,
        mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        def compute(rows: slice) -> Any:
            return stock(model, tokens[rows], mask[rows], logits_to_keep, **options)

        purpose = f"log probabilities {next(self._passes)}"
        batches = self._map(purpose, compute, len(tokens), batch_size or len(tokens), [model])
        values, entropies, losses = zip(*batches, strict=True)
        return (
            torch.cat(values),
            None if entropies[0] is None else torch.cat(entropies),
            None if losses[0] is None else torch.stack(losses).mean(),
        )

    def _map(
        self,
        purpose: str,
        compute: Callable[[slice], Any],
        row_count: int,
        unit_size: int,
        models: list[torch.nn.Module],
    ) -> list[Any]:
        """Collective. Calls `compute` for each run of `unit_size` rows, on one of the ranks."""
        units = [slice(first, first + unit_size) for first in range(0, row_count, unit_size)]
        origin = RandomStream(self._plan.seed, f"GRPO/{purpose}").for_seed(self._plan.epoch)
        streams = [origin.for_leaf(self._position, index) for index in range(len(units))]
        merged = self._trainer._distinit.additions.merged

        def compute_and_record(index: int) -> tuple[Any, bytes]:
            # A subclass may log from the methods that run here.
            with merged.recording() as changes:
                result = compute(units[index])
            EndOfCopies(self._trainer.args.device).wait()
            return result, pickle.dumps(changes)

        outcomes = map_over_ranks(
            self._dist, compute_and_record, streams, models, f"GRPO's {purpose}"
        )
        for _, changes in outcomes:
            merged.apply(pickle.loads(changes))
        return [result for result, _ in outcomes]
