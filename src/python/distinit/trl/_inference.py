"""Divides passes without gradients among the ranks, such as the generation of completions."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from accelerate.state import PartialState
from accelerate.utils import send_to_device

from distinit import _strict
from distinit._core import Context
from distinit._random import RandomStream
from distinit.torch._evaluation_buffers import EvaluationBuffers
from distinit.torch._micro_batch import evaluating
from distinit.torch._rank import all_generators_kept, seed_all_generators
from distinit.torch._sharding.exchange import serving
from distinit.torch._training import gather

_Result = TypeVar("_Result")


def map_over_ranks(
    dist: Context,
    compute: Callable[[int], _Result],
    streams: Sequence[RandomStream],
    models: Sequence[torch.nn.Module],
    name: str,
) -> list[_Result]:
    """Collective. Returns `compute(index)` for each index of `streams`, on all ranks.

    Each call runs on one rank, with the generators seeded from its stream. What it writes to the
    buffers of `models` is undone or refused, so it does not matter which rank that is.
    """
    watchers = [EvaluationBuffers(model) for model in models]
    own = {}
    with all_generators_kept(dist), serving(dist):
        for index in range(dist.rank, len(streams), dist.size):
            seed_all_generators(dist, streams[index])
            with evaluating(dist):
                result = send_to_device(compute(index), "cpu")
            own[index] = result, [text for watcher in watchers for text in watcher.undo_writes()]
    results = gather(dist, own, name)
    for _, problems in results:
        for problem in problems:
            _strict.refuse(dist, problem, topic="evaluation writes", on_all_ranks=True)
    for watcher in watchers:
        watcher.check_large_buffers(dist)
    return [send_to_device(result, PartialState().device) for result, _ in results]
