"""The collectives' gradients as Horovod defines them, for any framework.

Each function takes the gradients of a collective's results, and returns those of its inputs. As in
Horovod, the gradients of allgather and broadcast are averaged over the ranks, and the gradient of
reducescatter is `size` times the true derivative.
"""

from collections.abc import Sequence

from distinit._arrays import Array
from distinit.horovod import _operations
from distinit.horovod._basics import Sum, rank
from distinit.horovod._operations import Reduction
from distinit.horovod._process_sets import ProcessSet, negotiator_of

Arrays = Sequence[Array]


def of_allreduce(gradients: Arrays, reduction: Reduction, process_set: ProcessSet) -> list[Array]:
    return _operations.allreduce(gradients, reduction, None, process_set, list).wait()


def of_allgather(
    gradients: Arrays, shapes: Sequence[Sequence[int]], process_set: ProcessSet
) -> list[Array]:
    """`shapes` are those of this rank's inputs."""
    lengths = [shape[0] if shape else 1 for shape in shapes]
    by_rank = _operations.allgather_object(lengths, None, process_set)
    before = by_rank[: negotiator_of(process_set).group.rank]
    own_rows = []
    for index, total in enumerate(of_allreduce(gradients, Reduction(), process_set)):
        start = sum(theirs[index] for theirs in before)
        own_rows.append(total[start : start + lengths[index]].reshape(shapes[index]))
    return own_rows


def of_broadcast(gradients: Arrays, root_rank: int, process_set: ProcessSet) -> list[Array]:
    totals = of_allreduce(gradients, Reduction(), process_set)
    if rank() != root_rank:
        for total in totals:
            total[...] = 0
    return totals


def of_reducescatter(
    gradients: Arrays, reduction: Reduction, process_set: ProcessSet
) -> list[Array]:
    factor = reduction.prescale_factor * reduction.postscale_factor
    if reduction.op == Sum:
        factor *= negotiator_of(process_set).group.size
    scaled = [gradient * factor for gradient in gradients]
    return _operations.allgather(scaled, None, process_set, list).wait()


def of_alltoall(
    gradient: Array, received: list[int], length: int, process_set: ProcessSet
) -> Array:
    """`length` is the input's number of rows. Rows that were not sent get a gradient of zero."""
    rows, _ = _operations.alltoall(gradient, received, None, process_set, list).wait()
    return _operations.padded(rows, length)
