"""Uses the Python API of distinit 0.1.0. Nothing printed depends on the machine."""

import copy
import datetime
import pickle
import random

import numpy as np

import distinit

LEAVES = 7

options: distinit.Options = {"gpus": "none", "log_level": "error", "trace": None}
dist = distinit.init(
    seed=42,
    deterministic=True,
    intra_op_threads=1,
    inter_op_threads=1,
    init_timeout="2min",
    collective_timeout=datetime.timedelta(minutes=2),
    comm=None,
    **options,
)
last = dist.size - 1


def show(name, *values):
    """Rank 0 prints one line, with each rank's values if they differ."""
    text = " ".join(map(str, values))
    texts = [distinit.broadcast_object(dist, text, root) for root in range(dist.size)]
    if dist.rank == 0:
        print(f"{name}:", *(f"[{each}]" for each in (texts if len(set(texts)) > 1 else [text])))


def context():
    show("rank", dist.rank, dist.size, dist.local_rank, dist.local_size)
    show("node", dist.node_rank, dist.node_count, dist.cross_rank, dist.cross_size)
    show("seeds", dist.master_seed, dist.seed, random.getrandbits(32), np.random.randint(1000))
    show("threads", dist.intra_op_threads, dist.inter_op_threads)
    show("machine", bool(dist.host), bool(dist.cpus), len(dist.gpus), bool(distinit.__version__))
    show("options", dist.options["seed"], dist.options["gpus"])
    show("context", isinstance(dist, distinit.Context), distinit.init() is dist)


def collectives():
    distinit.barrier(dist)
    distinit.barrier(dist=dist, name="named")
    first, second = np.full(3, dist.rank + 10), np.full((2, 2), dist.rank + 0.5)
    distinit.broadcast(dist, first)
    distinit.broadcast(dist=dist, values=second, root=last, name="second")
    value = distinit.broadcast_object(dist=dist, value={"from": dist.rank}, root=last, name="dict")
    show("broadcast", first.tolist(), second.tolist(), value)

    calls = []
    distinit.on_rank_zero(dist=dist, work=lambda: calls.append("zero"), name="zero")
    distinit.on_every_rank(dist=dist, work=lambda: calls.append("every"), name="every")
    show("calls", *calls)


def draw(stream, count, dtype):
    return stream.fill(np.empty(count, "float64"), distinit.Normal()).astype(dtype)


def sums(dtype):
    name = np.dtype(dtype).name
    stream = distinit.RandomStream(dist, name)
    tree = distinit.TreeSum(dist, LEAVES, 70_001, dtype)
    for leaf in tree.my_leaves():
        tree.add(leaf, np.ones(70_001, dtype))
    tree.reset()
    for leaf in tree.my_leaves():
        tree.add(leaf, draw(stream.for_leaf(0, leaf), 70_001, dtype))
    show(f"tree of {name}", distinit.fingerprint(tree.finish(np.empty(70_001, dtype))))

    tree = distinit.TreeSum(
        dist=dist, leaves=LEAVES, elements=[5, 12], dtype=dtype, device="cpu", name="list"
    )
    for leaf in tree.my_leaves():
        values = draw(stream.for_leaf(1, leaf), 24, dtype)
        tree.add(leaf=leaf, values=[None if leaf % 2 else values[:5], values[::2]])
    totals = tree.finish(total=[np.empty(5, dtype), np.empty((3, 4), dtype)])
    show(f"list of {name}", distinit.fingerprint(tensors=totals))

    values = draw(stream.for_rank(dist.rank), 33, dtype)
    distinit.allreduce_sum(dist, values)
    distinit.allreduce_sum(dist=dist, values=values[:16], device="cpu", name="the first half")
    show(f"allreduce of {name}", distinit.fingerprint(values))


def exact_sums():
    mine = distinit.leaves_of(dist=dist, leaves=LEAVES)
    show("leaves", mine, list(distinit.leaves_of(dist, 2)))
    terms = [[1e30, 1, -1e30, 0.25, 1e-30, 3, -1e-30][leaf] for leaf in mine]
    of_list = distinit.exact_sum(dist, terms)
    of_array = distinit.exact_sum(dist=dist, values=np.array(terms, "float32"), name="array")
    show("exact sums", of_list, of_array, distinit.exact_sum(dist, 0.5))


def streams():
    stream = distinit.RandomStream(seed=dist, purpose="draws")
    for distribution, dtype in [
        (distinit.Uniform(low=-1, high=2), "float32"),
        (distinit.UniformInt(low=-5, high=1000), "int64"),
        (distinit.Normal(mean=0, stddev=0.02), "float32"),
        (distinit.TruncatedNormal(mean=0, stddev=0.02), "float32"),
        (distinit.TruncatedNormal(bounds=(-0.5, 3)), "float64"),
        (distinit.Bernoulli(probability=0.9), "bool"),
    ]:
        values = stream.fill(out=np.empty((10, 10), dtype), distribution=distribution)
        one = stream.draw(distribution=distribution)
        show(type(distribution).__name__, distinit.fingerprint(values), one)
    children = [
        stream.for_leaf(step=1, leaf=2),
        stream.for_sample(step=1, sample=2),
        stream.for_seed(seed=3),
        stream.for_rank(rank=dist.rank),
        distinit.RandomStream(7, "draws"),
    ]
    show("children", *(child.bits() for child in children))
    stream.seek(position=100)
    show("permutation", stream.permutation(count=10), stream.position)
    show("copies", copy.copy(stream).bits(), pickle.loads(pickle.dumps(stream)).bits())

    sampler = distinit.Sampler(dist, 100, 32, LEAVES)
    show("sampler", sampler.leaves, sampler.steps_per_epoch, sampler.epoch_of(step=9))
    show("batch", sampler.batch_size(step=3), sampler.samples(step=5, leaf=2))
    show("sample", pickle.loads(pickle.dumps(sampler)).sample_at(epoch=2, position=17))
    in_order = distinit.Sampler(
        seed=7, samples=9, batch_size=4, leaves=2, shuffle=False, purpose="validation"
    )
    show("in order", in_order.samples(1, 1))


def kind_of(call):
    try:
        call()
    except distinit.Error as error:
        kinds = ("input", "system", "mismatch", "divergence", "timeout", "rank_left")
        return [kind for kind in kinds if error.kind == getattr(distinit.ErrorKind, kind)]
    return "no error"


def audit_and_errors():
    audit = distinit.Audit(dist=dist)
    state = {"weights": np.arange(6, dtype="float32").reshape(2, 3), "absent": None}
    for leaf in distinit.leaves_of(dist, LEAVES):
        audit.record(step=0, name="inputs", leaf=leaf, tensors=[np.full(2, leaf)])
    audit.replicated(step=0, name="model", tensors=state)
    show("state", distinit.fingerprint(state), issubclass(distinit.DistinitWarning, Warning))

    show("a bad seed", kind_of(lambda: distinit.RandomStream(-1, "draws")))
    show("an exception on rank 0", kind_of(lambda: distinit.on_rank_zero(dist, lambda: 1 / 0)))
    show("ranks that differ", kind_of(lambda: audit.replicated(1, "rank", np.full(3, dist.rank))))
    show("calls that differ", kind_of(lambda: distinit.barrier(dist, name=str(dist.rank))))


context()
collectives()
for each_type in ("float16", np.float32, np.dtype("float64")):
    sums(each_type)
exact_sums()
streams()
audit_and_errors()
distinit.finalize()
