"""Feeds Lightning's loops. Training sees one batch a step, and the others this rank's share."""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Any

from lightning.pytorch.loops import evaluation_loop, fit_loop, prediction_loop
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.trainer.states import RunningStage

from distinit._patching import replaced, require_attributes
from distinit.lightning._metrics import Record
from distinit.torch._evaluation_buffers import EvaluationBuffers
from distinit.torch._loader import Step, StepLoader
from distinit.torch._micro_batch import evaluating
from distinit.torch._reading import batch_count
from distinit.torch._training import gather, unsupported


class Loader:
    """What `trainer.train_dataloader` and its kin are: the user's, but for a length in steps."""

    def __init__(self, steps: StepLoader, *, counts_steps: bool) -> None:
        self.steps = steps
        self._counts_steps = counts_steps

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "steps").loader, name)

    def __len__(self) -> int:
        return len(self.steps) if self._counts_steps else batch_count(self.steps.loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.steps.loader


def install(strategy_type: type) -> None:
    """Lightning has no public way to choose a fetcher. Other strategies keep theirs."""

    def select(trainer: Any, stage: RunningStage) -> _DataFetcher:
        stock = _select_data_fetcher(trainer, stage)
        if not isinstance(trainer.strategy, strategy_type):
            return stock
        if isinstance(stock, _DataLoaderIterDataFetcher):
            raise unsupported("a step that takes dataloader_iter", "let it take one batch")
        return (_TrainingFetcher if stage == RunningStage.TRAINING else _EvaluationFetcher)(trainer)

    for loop in (fit_loop, evaluation_loop, prediction_loop):
        require_attributes(loop, "_select_data_fetcher")
        loop._select_data_fetcher = select


class _Fetcher(_DataFetcher):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._items: Generator[Any, None, None] | None = None

    def __iter__(self) -> "_Fetcher":
        # It sets the length, and starts none of the user's loaders, whose __iter__ is lazy.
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
    """Follows Lightning's counters, so it goes on wherever a checkpoint has put them."""

    def setup(self, combined_loader: Any) -> None:
        if not isinstance(combined_loader.iterables, Loader):
            raise unsupported(
                "a collection of training DataLoaders",
                "join their data sets in one, such as a StackDataset",
            )
        super().setup(combined_loader)
        self._expected: tuple[int, int] | None = None

    def __next__(self) -> tuple[Any, int, int]:
        trainer, steps = self._trainer, self.combined_loader.iterables.steps
        place = trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if self._items is None or place != self._expected:
            steps._seek(*place)
            self._items = iter(steps)
        self._expected = place[0], place[1] + 1

        self._start_profiler()
        step = next(self._items, None) if place[1] < trainer.num_training_batches else None
        self._stop_profiler()
        self.done = step is None or step.is_last or place[1] + 1 >= trainer.num_training_batches
        if step is None:
            raise StopIteration
        self.fetched += 1
        return trainer.strategy._begin_step(step), place[1], 0


class _EvaluationFetcher(_Fetcher):
    """Lightning's loop runs this rank's batches. Between them, all ranks take in all results."""

    def __next__(self) -> tuple[Any, int, int]:
        if self._items is None:
            self._items = self._batches()
        item: tuple[Any, int, int] = next(self._items)
        return item

    def _batches(self) -> Generator[tuple[Any, int, int], None, None]:
        trainer, loaders = self._trainer, self.combined_loader.flattened
        loop = trainer._active_loop
        is_single = isinstance(self.combined_loader.iterables, Loader)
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
        for index, (loader, limit) in enumerate(zip(loaders, loop.max_batches, strict=True)):
            if index > 0 and not trainer.predicting:
                loop._store_dataloader_outputs()
            for step in trainer.strategy._evaluation_steps(loader.steps) if limit else ():
                yield from self._run(loop, step, index, limit)
                if step._position(step.size) >= limit:
                    break
        if self._has_shared:
            self._buffers.check_large_buffers(trainer.strategy._dist)
        self.done = True

    def _run(
        self, loop: Any, step: Step, index: int, limit: float
    ) -> Iterator[tuple[Any, int, int]]:
        metrics, records = self._trainer.strategy._metrics, []
        is_shared = step._group is self._trainer.strategy._dist
        self._has_shared |= is_shared
        for leaf, batch in step._by_leaf():
            if step._position(leaf) < limit:
                with (
                    _uncounted(loop),
                    evaluating(self._trainer.strategy._dist),
                    metrics.recording(loop, None, is_shared=is_shared) as record,
                ):
                    yield batch, step._position(leaf), index
                if is_shared:
                    record.problems += self._buffers.undo_writes()
                records.append(record.to_cpu())
        everyones = gather(step._group, records, "evaluation")
        for position, record in zip(itertools.count(step._position(0)), everyones):
            is_last = position + 1 >= limit or (
                step.is_last and position + 1 == step._position(step.size)
            )
            is_last_loader = index + 1 == len(self.combined_loader.flattened)
            self._count(loop, record, index, is_last=is_last and is_last_loader)

    def _count(self, loop: Any, record: Record, index: int, *, is_last: bool) -> None:
        """What Lightning's loop does for a batch, without the hooks, which have run."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        loop.batch_progress.increment_by(1)
        loop.batch_progress.is_last_batch = is_last
        if trainer.predicting:
            trainer.strategy._metrics.apply([record], None)
            return
        connector.on_batch_start(None, index if loop.num_dataloaders > 1 else None)
        trainer.strategy._metrics.apply([record], loop._results)
        connector.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[index])
            loop._seen_batches_per_dataloader[index] += 1


def _uncounted(loop: Any) -> contextlib.AbstractContextManager[None]:
    """Counters that follow one rank's share would tie a checkpoint to the layout."""
    blanks = {"batch_progress": copy.deepcopy(loop.batch_progress)}
    if not loop.trainer.predicting:
        blanks.update(_seen_batches_per_dataloader=defaultdict(int), _logged_outputs=[])
    return replaced(loop, **blanks)
