"""Records the batches of every `DataLoader`, and the operators that load the batch that differs."""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from distinit_tracer.record import log
from distinit_tracer.record.digests import digest_of_batch, tensors_in
from distinit_tracer.record.operators import OperatorLog
from distinit_tracer.record.patches import around
from distinit_tracer.record.steps import StepRecorder

_MOST_DATASET_WRAPPERS = 8


def attach(steps: StepRecorder, operator_log: OperatorLog | None) -> None:
    passes = itertools.count()

    @around(DataLoader, "__iter__")
    def begin_pass(iterate: Callable[..., Any], loader: DataLoader) -> Any:
        iterator = iterate(loader)
        iterator._distinit_pass = next(passes), vars(loader).get("_distinit_site")
        return iterator

    @around(_BaseDataLoaderIter, "__next__")
    def take_batch(take: Callable[..., Any], iterator: Any) -> Any:
        batch = take(iterator)
        pass_number, made_at = getattr(iterator, "_distinit_pass", (0, None))
        name = f"batch {iterator._num_yielded - 1} of loader pass {pass_number}"
        digest = digest_of_batch(batch)
        steps.add_batch(name, digest)
        if operator_log is not None:
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            order = log.site_of(type(iterator._index_sampler).__iter__) or log.site_of(
                type(sampler).__iter__
            )
            sites = {"order": order or made_at, "loader": made_at}
            operator_log.add_batch(name, digest, tensors_in(batch), sites)
        return batch

    if operator_log is None:
        return

    @around(DataLoader, "__init__")
    def make_loader(
        make: Callable[..., None], loader: DataLoader, /, *arguments: Any, **options: Any
    ) -> None:
        make(loader, *arguments, **options)
        vars(loader)["_distinit_site"] = log.users_site()

    @around(_MapDatasetFetcher, "fetch")
    @around(_IterableDatasetFetcher, "fetch")
    def fetch(load: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        # The workers load the batches in turn.
        count = fetcher._distinit_count = getattr(fetcher, "_distinit_count", -1) + 1
        worker = torch.utils.data.get_worker_info()
        batch_index = count if worker is None else count * worker.num_workers + worker.id
        is_traced = batch_index == log.SETTINGS["window"]["batch"]
        with operator_log.loading(is_traced=is_traced) as events:
            batch = load(fetcher, indices)
        if events is not None:
            facts = {"indices": zlib.crc32(repr(indices).encode()), "site": _site_of(fetcher)}
            operator_log.save_loading(events, digest_of_batch(batch), tensors_in(batch), facts)
        return batch


def _site_of(fetcher: Any) -> log.Site:
    """The user's function that makes the samples, which a Subset and the like may wrap."""
    dataset = fetcher.dataset
    for _ in range(_MOST_DATASET_WRAPPERS):
        for name in ("__getitem__", "__iter__"):
            if site := log.site_of(getattr(type(dataset), name, None)):
                return site
        dataset = getattr(dataset, "dataset", None)
    return log.site_of(fetcher.collate_fn)
