"""The fetchers that hand batches to Lightning's loops.

The training loop gets one batch for each step. An evaluation or prediction loop gets this rank's
share of the batches.
"""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Any

from lightning.pytorch.loops import evaluation_loop, fit_loop, prediction_loop
from lightning.pytorch.trainer.states import RunningStage

from distinit._patching import replaced
from distinit.lightning._internals import DataFetcher, IteratorFetcher
from distinit.lightning._metrics import Record
from distinit.torch._evaluation_buffers import EvaluationBuffers
from distinit.torch._loader import Step, StepLoader
from distinit.torch._micro_batch import evaluating
from distinit.torch._reading import batch_count
from distinit.torch._training import gather, unsupported


class LoaderView:
    """What `trainer.train_dataloader` and the other loaders become.

    It acts as the user's loader, and gives the fetchers its `StepLoader`. With `counts_steps`, its
    length is the number of steps.
    """

    def __init__(self, steps: StepLoader, *, counts_steps: bool) -> None:
        self.steps = steps
        self._counts_steps = counts_steps

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "steps").loader, name)

    def __len__(self) -> int:
        return len(self.steps) if self._counts_steps else batch_count(self.steps.loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.steps.loader


@contextlib.contextmanager
def fetchers_replaced(own_trainer: Any) -> Iterator[None]:
    """Makes a trainer's loops use our fetchers. Lightning has no public way to choose them."""
    # This may be the function of another trainer, in one of whose hooks this one runs.
    outer = fit_loop._select_data_fetcher

    def select(trainer: Any, stage: RunningStage) -> Any:
        stock = outer(trainer, stage)
        if trainer is not own_trainer:
            return stock
        if isinstance(stock, IteratorFetcher):
            raise unsupported("a step that takes dataloader_iter", "let it take one batch")
        return (_TrainingFetcher if stage == RunningStage.TRAINING else _EvaluationFetcher)(trainer)

    with (
        replaced(fit_loop, _select_data_fetcher=select),
        replaced(evaluation_loop, _select_data_fetcher=select),
        replaced(prediction_loop, _select_data_fetcher=select),
    ):
        yield


class _Fetcher(DataFetcher):
    """A fetcher whose batches come from a generator, which it closes when a loop restarts.

    Lightning expects each item to be a batch, its index, and the index of its loader.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._items: Generator[Any, None, None] | None = None

    def __iter__(self) -> "_Fetcher":
        # This sets the length. It starts no loader, since `LoaderView.__iter__` is lazy.
        super().__iter__()
        self._close()
        return self

    def teardown(self) -> None:
        self._close()
        super().teardown()

    def _close(self) -> None:
        if self._items is not None:
            self._items.close()
        self._items = None


class _TrainingFetcher(_Fetcher):
    """Fetches the step that Lightning's counters name, so it follows a loaded checkpoint."""

    def setup(self, combined_loader: Any) -> None:
        if not isinstance(combined_loader.iterables, LoaderView):
            raise unsupported(
                "a collection of training DataLoaders",
                "join their data sets in one, such as a StackDataset",
            )
        super().setup(combined_loader)
        self._expected: tuple[int, int] | None = None

    def __next__(self) -> tuple[Any, int, int]:
        trainer, steps = self._trainer, self.combined_loader.iterables.steps
        position = trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if self._items is None or position != self._expected:
            steps._seek(*position)
            self._items = iter(steps)
        self._expected = position[0], position[1] + 1

        self._start_profiler()
        step = next(self._items, None) if position[1] < trainer.num_training_batches else None
        self._stop_profiler()
        self.done = step is None or step.is_last or position[1] + 1 >= trainer.num_training_batches
        if step is None:
            raise StopIteration
        self.fetched += 1
        return trainer.strategy._begin_step(step), position[1], 0


class _EvaluationFetcher(_Fetcher):
    """Shares an evaluation's batches among the ranks, in rounds of one batch for each.

    Lightning's loop runs this rank's batch, while what it logs goes into a `Record`. The ranks then
    exchange their records, and each applies all of them in order. So every rank's metrics and
    counters are those of one process that has run all batches.
    """

    def __next__(self) -> tuple[Any, int, int]:
        if self._items is None:
            self._items = self._batches()
        item: tuple[Any, int, int] = next(self._items)
        return item

    def _batches(self) -> Generator[tuple[Any, int, int], None, None]:
        trainer, loaders = self._trainer, self.combined_loader.flattened
        loop = trainer._active_loop
        is_single = isinstance(self.combined_loader.iterables, LoaderView)
        if self.combined_loader._mode != "sequential" and not is_single:
            raise unsupported(
                f"a CombinedLoader with mode={self.combined_loader._mode!r}",
                "evaluate on a list of DataLoaders",
            )
        if trainer.sanity_checking:
            # A step may ask for estimated_stepping_batches, and loading is collective.
            trainer.fit_loop.setup_data()
        self._buffers = EvaluationBuffers(trainer.lightning_module)
        self._has_shared = False
        for loader_index, (loader, limit) in enumerate(zip(loaders, loop.max_batches, strict=True)):
            if loader_index > 0 and not trainer.predicting:
                loop._store_dataloader_outputs()
            for step in trainer.strategy._evaluation_steps(loader.steps) if limit else ():
                yield from self._run(loop, step, loader_index, limit)
                if step._position(step.size) >= limit:
                    break
        if self._has_shared:
            self._buffers.check_large_buffers(trainer.strategy._dist)
        self.done = True

    def _run(
        self, loop: Any, step: Step, loader_index: int, limit: float
    ) -> Iterator[tuple[Any, int, int]]:
        """One round: yields this rank's batch, if it has one, and then applies all records."""
        metrics, records = self._trainer.strategy._metrics, {}
        is_shared = step._group is self._trainer.strategy._dist
        self._has_shared |= is_shared
        for leaf, batch in step._by_leaf():
            if step._position(leaf) < limit:
                with (
                    _uncounted(loop),
                    evaluating(self._trainer.strategy._dist),
                    metrics.recording(loop, None, is_shared=is_shared) as record,
                ):
                    yield batch, step._position(leaf), loader_index
                if is_shared:
                    record.problems += self._buffers.undo_writes()
                records[leaf] = record.to_cpu()
        all_records = gather(step._group, records, "evaluation")
        for position, record in zip(itertools.count(step._position(0)), all_records):
            is_last = position + 1 >= limit or (
                step.is_last and position + 1 == step._position(step.size)
            )
            is_last_loader = loader_index + 1 == len(self.combined_loader.flattened)
            self._count(loop, record, loader_index, is_last=is_last and is_last_loader)

    def _count(self, loop: Any, record: Record, loader_index: int, *, is_last: bool) -> None:
        """Does the bookkeeping of Lightning's loop for one batch, whose hooks have run already."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        loop.batch_progress.increment_by(1)
        loop.batch_progress.is_last_batch = is_last
        if trainer.predicting:
            trainer.strategy._metrics.apply([record], None)
            return
        connector.on_batch_start(None, loader_index if loop.num_dataloaders > 1 else None)
        trainer.strategy._metrics.apply([record], loop._results)
        connector.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader_index])
            loop._seen_batches_per_dataloader[loader_index] += 1


def _uncounted(loop: Any) -> contextlib.AbstractContextManager[None]:
    """Hides a batch from the loop's counters, since `_count` counts the batches of all ranks."""
    blanks = {"batch_progress": copy.deepcopy(loop.batch_progress)}
    if not loop.trainer.predicting:
        blanks.update(_seen_batches_per_dataloader=defaultdict(int), _logged_outputs=[])
    return replaced(loop, **blanks)
