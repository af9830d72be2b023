"""Python computes what C++ does, and reads every kind of array rightly or not at all."""

import copy
import json
import math
import pickle
import threading

import numpy as np
import pytest

import distinit


def values_of_the_twin(seed):
    import numpy as np

    import distinit as d

    dist = d.init(seed=seed)
    root = d.RandomStream(dist, "twin")

    def drawn(stream, distribution, dtype):
        stream.seek(0)
        return stream.fill(np.empty(1000, dtype), distribution)

    values = {
        "uniform": drawn(root, d.Uniform(-1, 3), "float32"),
        "normal": drawn(root.for_sample(1, 2), d.Normal(0.5, 2), "float64"),
        "truncated": drawn(root.for_seed(3), d.TruncatedNormal(0, 0.02), "float32"),
        "bounded": drawn(root.for_rank(4), d.TruncatedNormal(bounds=(0.5, 4)), "float64"),
        "integers": drawn(root.for_seed(5).for_leaf(6, 7), d.UniformInt(-5, 1000), "int64"),
        "mask": drawn(root, d.Bernoulli(0.9), "bool"),
        "order": np.array(d.RandomStream(dist, "twin").permutation(1000)),
        "samples": np.array(d.Sampler(dist, 100, 30, leaves=4).samples(9, 2)),
    }
    for dtype in ("float32", "float64"):
        total = d.TreeSum(dist, 5, 1000, dtype)
        for leaf in total.my_leaves():
            total.add(leaf, drawn(root.for_leaf(0, leaf), d.Normal(), dtype))
        values[dtype] = total.finish(np.empty(1000, dtype))
    values["exact"] = d.exact_sum(dist, drawn(root, d.Normal(), "float64")[dist.rank :: dist.size])
    return {name: d.fingerprint(value) for name, value in values.items()}


def test_python_and_cpp_give_the_same_values(job, run, build):
    expected = json.loads(run([build / "mpi_tests/bin/python_twin"]).out)
    assert job(3, values_of_the_twin, 42).results == [expected] * 3
    [other] = job(None, values_of_the_twin, 43).results
    assert all(other[name] != expected[name] for name in expected)


def test_a_stream_goes_on_where_it_was_copied():
    stream = distinit.RandomStream(2**64 - 1, "purpose").for_leaf(3, np.int64(4))
    first = stream.draw(distinit.Normal())
    twins = [copy.copy(stream), pickle.loads(pickle.dumps(stream))]
    second = stream.draw(distinit.Normal())
    assert [twin.draw(distinit.Normal()) for twin in twins] == [second, second]
    stream.seek(0)
    assert stream.fill(np.empty(2), distinit.Normal()).tolist() == [first, second]
    assert first != second


def test_an_epoch_has_each_sample_once():
    sampler = pickle.loads(pickle.dumps(distinit.Sampler(1, samples=10, batch_size=4, leaves=3)))
    steps = range(sampler.steps_per_epoch)
    seen = [sample for step in steps for leaf in range(3) for sample in sampler.samples(step, leaf)]
    assert sorted(seen) == list(range(10)) != seen
    assert [sampler.batch_size(step) for step in steps] == [4, 4, 2]


def unaligned(values):
    view = np.frombuffer(bytearray(values.nbytes + 1), values.dtype, offset=1).reshape(values.shape)
    view[...] = values
    return view


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def field_of_a_record(values):
    records = np.zeros(values.shape, [("pad", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


ODD_FORMS = {
    "column-major": np.asfortranarray,
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "big-endian": lambda values: values.astype(">f4"),
    "unaligned": unaligned,
    "read-only": read_only,
    "record": field_of_a_record,
}


@pytest.mark.parametrize("form", ODD_FORMS.values(), ids=ODD_FORMS)
def test_an_odd_array_is_read_rightly_and_never_written(dist, form):
    values = np.arange(6, dtype="float32").reshape(2, 3)
    odd = form(values)
    assert distinit.fingerprint(odd) == distinit.fingerprint(values.tobytes())
    assert distinit.exact_sum(dist, odd) == 15
    total = distinit.TreeSum(dist, 1, 6)
    total.add(0, odd)
    for write in (
        total.finish,
        lambda out: distinit.allreduce_sum(dist, out),
        lambda out: distinit.broadcast(dist, out),
        lambda out: distinit.RandomStream(0, "").fill(out, distinit.Uniform()),
    ):
        with pytest.raises(distinit.Error, match=r"contiguous|aligned|read-only|byte order"):
            write(odd)
    assert (odd == values).all()
    assert (total.finish(np.empty_like(values)) == values).all()


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (np.ones(3), "is float64; convert it to float32"),
        (np.ones(3, "complex64"), "a type that distinit lacks"),
        (np.ones(4, "float32"), "has 4 elements"),
        (np.ones(0, "float32"), "for zeros, pass None"),
        (np.ma.ones(3, "float32"), "mask would be ignored"),
        (np.array(["a", "b", "c"]), "cannot be this"),
        ("abc", "cannot be this str"),
        ([np.ones(3, "float32")] * 2, "has 2 tensors"),
    ],
)
def test_a_bad_leaf_is_refused_and_changes_nothing(dist, leaf, message):
    total = distinit.TreeSum(dist, 1, 3)
    with pytest.raises(distinit.Error, match=f"rank 0.*{message}") as caught:
        total.add(0, leaf)
    assert pickle.loads(pickle.dumps(caught.value)).kind == distinit.ErrorKind.input
    total.add(0, np.ones(3, "float32"))
    assert total.finish(np.empty(3, "float32")).tolist() == [1, 1, 1]


def test_bad_arguments_name_the_value(dist):
    endless = []
    endless.append(endless)
    for call, message in [
        (lambda: distinit.TreeSum(dist, 1, 3, "int32"), "cannot sum 'int32'"),
        (lambda: distinit.TreeSum(dist, 1, -3), "-3 elements"),
        (lambda: distinit.TreeSum(dist, 0, 3), "0 leaves"),
        (lambda: distinit.TreeSum(dist, 1, 3, device="tpu"), "'tpu'"),
        (lambda: distinit.RandomStream(-1, ""), "seed cannot be -1"),
        (lambda: distinit.RandomStream(1, "").for_leaf(-1, 0), "for_leaf cannot be -1"),
        (lambda: distinit.RandomStream(1, "").draw(distinit.Bernoulli(1.5)), "1.5"),
        (lambda: distinit.fingerprint({"a": {"b": {1}}}), "tensor 'a/b' cannot be this set"),
        (lambda: distinit.fingerprint({"a/b": 1, "a": {"b": 2}}), "names are 'a/b'"),
        (lambda: distinit.fingerprint(endless), "nested more than 32 deep"),
        (lambda: distinit.fingerprint(2**64), "65 bits"),
    ]:
        with pytest.raises(distinit.Error, match=message):
            call()


def test_any_seed_has_a_fingerprint():
    assert distinit.fingerprint(2**63) == distinit.fingerprint(np.array([2**63], "uint64"))
    assert distinit.fingerprint(2**63) != distinit.fingerprint(2**63 + 1)


def test_half_floats_add_as_float32_and_none_is_zeros(dist):
    total = distinit.TreeSum(dist, 3, [1, 0, 2], np.float16)
    for leaf, value in enumerate([2048, 1, 1]):
        total.add(leaf, [np.float16(value), np.empty(0, "float16"), None])
    first, _, last = total.finish([np.ones(size, "float16") for size in (1, 0, 2)])
    assert (first.tolist(), last.tolist()) == ([2050], [0, 0])
    assert np.float16(2048) + np.float16(1) + np.float16(1) == 2048


def test_exact_sum_takes_plain_numbers(dist):
    terms = [1e100, 1.0, -1e100, 0.1]
    assert distinit.exact_sum(dist, terms) == math.fsum(terms) != (1e100 + 1.0 - 1e100 + 0.1)
    assert [distinit.exact_sum(dist, values) for values in (3, [], np.float32(0.5))] == [3, 0, 0.5]


def test_exact_sum_rounds_no_integer_before_it_adds(dist):
    assert distinit.exact_sum(dist, [2**53 + 1, -(2**53)]) == 1
    assert (
        distinit.exact_sum(dist, [10**40 + 1, 0.5, -(10**40), np.int64(2**62 + 1), -(2**62)]) == 2.5
    )
    assert distinit.exact_sum(dist, np.array([True, True, False])) == 2
    assert distinit.exact_sum(dist, np.array([2048, 1, 1], "float16")) == 2050


@pytest.mark.parametrize("dtype", [sign + size for sign in "iu" for size in "1248"])
def test_exact_sum_of_integers_is_pythons_sum_rounded_once(dist, dtype):
    choices, limits = np.random.default_rng(1), np.iinfo(dtype)
    for count in range(0, 500, 7):
        values = choices.integers(limits.min, limits.max, count, dtype, endpoint=True)
        expected = float(sum(values.tolist()))
        assert distinit.exact_sum(dist, values) == expected
        assert distinit.exact_sum(dist, values.tolist()) == expected


def test_a_plain_array_is_not_copied(dist):
    import tracemalloc

    values = np.ones(1 << 20, "float32")
    total = distinit.TreeSum(dist, 1, values.size)
    tracemalloc.start()
    total.add(0, values)
    total.finish(values)
    distinit.Audit(dist).replicated(0, "values", {"plain": values, "absent": None})
    plain = tracemalloc.get_traced_memory()[1]
    total.add(0, values[::-1])
    reversed_ = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plain < values.nbytes / 10 < values.nbytes <= reversed_


def test_threads_that_share_a_stream_get_different_draws():
    stream = distinit.RandomStream(1, "shared")
    parts = np.empty((4, 100_000))
    threads = [
        threading.Thread(target=stream.fill, args=(row, distinit.Uniform())) for row in parts
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    whole = distinit.RandomStream(1, "shared").fill(np.empty(parts.size), distinit.Uniform())
    assert (np.sort(parts, axis=None) == np.sort(whole)).all()
