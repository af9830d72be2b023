"""Records the batches of every `DataLoader`, and traces the loading of the one that differs."""

import functools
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
from distinit_tracer.record.operators import Trace
from distinit_tracer.record.steps import Steps


def attach(steps: Steps, trace: Trace | None) -> None:
    passes = itertools.count()

    @_around(DataLoader, "__iter__")
    def begin_pass(iterate: Callable[[], Any], loader: DataLoader) -> Any:
        iterator = iterate()
        iterator._distinit_pass = next(passes), vars(loader).get("_distinit_site")
        return iterator

    @_around(_BaseDataLoaderIter, "__next__")
    def take_batch(take: Callable[[], Any], iterator: Any) -> Any:
        batch = take()
        number, made_at = getattr(iterator, "_distinit_pass", (0, None))
        name, digest = f"{iterator._num_yielded - 1}/{number}", digest_of_batch(batch)
        steps.add_batch(name, digest)
        if trace is not None:
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            order = log.site_of(type(iterator._index_sampler).__iter__) or log.site_of(
                type(sampler).__iter__
            )
            sites = {"order": order or made_at, "loader": made_at}
            trace.add_batch(name, digest, tensors_in(batch), sites)
        return batch

    if trace is None:
        return

    @_around(DataLoader, "__init__")
    def make_loader(make: Callable[[], None], loader: DataLoader, *_: object) -> None:
        make()
        vars(loader)["_distinit_site"] = log.users_site()

    def fetch(load: Callable[[], Any], fetcher: Any, indices: Any) -> Any:
        count = fetcher._distinit_count = getattr(fetcher, "_distinit_count", -1) + 1
        worker = torch.utils.data.get_worker_info()
        number = count if worker is None else count * worker.num_workers + worker.id
        with trace.loading(is_traced=number == log.SETTINGS["window"].get("batch")) as events:
            batch = load()
        if events is not None:
            facts = {"indices": zlib.crc32(repr(indices).encode()), "site": _site_of(fetcher)}
            trace.save_loading(events, digest_of_batch(batch), tensors_in(batch), facts)
        return batch

    for kind in (_MapDatasetFetcher, _IterableDatasetFetcher):
        _around(kind, "fetch")(fetch)


def _site_of(fetcher: Any) -> log.Site:
    """The user's function that makes the samples, which a Subset and the like may wrap."""
    dataset = fetcher.dataset
    for _ in range(8):
        for name in ("__getitem__", "__iter__"):
            if site := log.site_of(getattr(type(dataset), name, None)):
                return site
        dataset = getattr(dataset, "dataset", None)
    return log.site_of(fetcher.collate_fn)


def _around(kind: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the call that it wraps, ready to be made, then its arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        method = getattr(kind, name)

        @functools.wraps(method)
        def wrapped(owner: Any, *arguments: Any, **options: Any) -> Any:
            call = functools.partial(method, owner, *arguments, **options)
            return wrapper(call, owner, *arguments)

        setattr(kind, name, wrapped)

    return install
