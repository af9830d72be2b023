"""Groups, and each operation on them against NumPy."""

import numpy as np
import pytest

import distinit

LIMIT = {"timeout": 300}


def check_operations():
    import functools

    import numpy as np

    import distinit

    dist = distinit.init(seed=1, collective_timeout=120)

    def values_of(rank, shape, dtype):
        return np.random.default_rng(rank).integers(0, 4, shape).astype(dtype)

    def require_equal(found, expected):
        assert type(found) is np.ndarray
        assert found.flags.writeable
        np.testing.assert_array_equal(found, expected, strict=True)

    def check_reductions(group, call, shape, dtype):
        parts = [values_of(rank, shape, dtype) for rank in range(group.size)]
        own = parts[group.rank]
        ops = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
        for op, combine in ops.items():
            array = own.copy()
            assert call("allreduce", group, array, op) is array
            require_equal(array, functools.reduce(combine, parts))
        shards = np.array_split(functools.reduce(np.add, parts), group.size)
        require_equal(call("reduce_scatter_sum", group, own), shards[group.rank])

    def check_moves(group, call, row, dtype):
        rank, ranks = group.rank, range(group.size)
        parts = [values_of(source, (2 * source, *row), dtype) for source in ranks]
        require_equal(call("allgather", group, parts[rank]), np.concatenate(parts))

        blocks = [[values_of(9 * a + b, ((a + b) % 3, *row), dtype) for b in ranks] for a in ranks]
        counts = np.array([len(block) for block in blocks[rank]])
        received = call("alltoall", group, np.concatenate(blocks[rank]), counts)
        require_equal(received, np.concatenate([sent[rank] for sent in blocks]))
        equal = np.stack([values_of(source, (group.size, *row), dtype) for source in ranks])
        require_equal(call("alltoall", group, equal[rank]), equal[:, rank])

        array = equal[rank].copy()
        call("broadcast", group, array, group.size - 1)
        require_equal(array, equal[-1])
        if rank > 0:
            call("send", group, equal[rank], 0)
        for source in ranks[1:] if rank == 0 else ():
            assert call("receive", group, array, source) is array
            require_equal(array, equal[source])

    def check_tree_sum(group):
        leaves = [np.random.default_rng(leaf).normal(size=11).astype("f") for leaf in range(5)]
        total = distinit.TreeSum(group, 5, [4, 7])

        def filled():
            for leaf in distinit.leaves_of(group, 5):
                total.add(leaf, [leaves[leaf][:4], leaves[leaf][4:]])
            return total

        whole, again = np.empty((2, 11), "f")
        filled().finish([whole[:4], whole[4:]])
        np.testing.assert_allclose(whole, np.sum(leaves, axis=0), atol=1e-5)
        totals = [again[:4], again[4:]]
        assert filled().finish_async(totals).wait() is totals
        require_equal(again, whole)
        shard = np.array_split(whole, group.size)[group.rank]
        require_equal(filled().finish_scatter(), shard)
        require_equal(filled().finish_scatter_async().wait(), shard)
        return distinit.fingerprint(whole)

    def check_the_rest(group):
        ranks = range(group.size)
        require_equal(distinit.allgather(group, np.array(group.rank)), np.arange(group.size))
        require_equal(distinit.allgather(group, group.rank / 2), np.arange(group.size) / 2)
        strided = np.arange(6).reshape(2, 3).T
        require_equal(distinit.allgather(group, strided), np.tile(strided, (group.size, 1)))
        objects = distinit.allgather_object(group, {"text": "x" * 9000 * group.rank})
        assert objects == [{"text": "x" * 9000 * rank} for rank in ranks]
        assert distinit.broadcast_object(group, group.rank, group.size - 1) == group.size - 1
        assert distinit.exact_sum(group, group.rank) == sum(ranks)
        calls = []
        distinit.on_rank_zero(group, lambda: calls.append(0))
        distinit.on_every_rank(group, lambda: calls.append(1))
        assert calls == ([0, 1] if group.rank == 0 else [1])

        # The two sums match as calls, and in their bits.
        mixed, plain = (np.random.default_rng(group.rank).normal(size=99) for _ in range(2))
        (distinit.allreduce if group.rank else distinit.allreduce_sum)(group, mixed)
        distinit.allreduce_sum(group, plain)
        require_equal(mixed, plain)
        members = distinit.allgather(group, dist.rank)
        distinit.Audit(group).replicated(0, "members", members)
        return members.tolist()

    def blocking(name, *arguments):
        return getattr(distinit, name)(*arguments)

    def in_flight(name, *arguments):
        return getattr(distinit, name + "_async")(*arguments).wait()

    backwards = dist.split(dist.rank % 2, -dist.rank, name="backwards")
    groups = {"world": dist.world, "local": dist.local, "cross": dist.cross, "split": backwards}
    for group in (dist, backwards):
        for call in (blocking, in_flight):
            for dtype in ("bool", "uint8", "int64", "float16", "float32"):
                check_reductions(group, call, (4, 2), dtype)
            for shape in [(0,), (0, 2), (4, 0), (2,), (20011, 3)]:
                check_reductions(group, call, shape, "float64")
            for row, dtype in [
                ((), "i2"),
                ((2, 3), "c8"),
                ((0,), "f"),
                ((2, 0), "?"),
                ((9001,), "d"),
            ]:
                check_moves(group, call, row, dtype)
            call("barrier", group)

    assert isinstance(dist, distinit.Group)
    assert repr(backwards).startswith(f"<distinit.Group 'backwards/{dist.rank % 2}': rank ")
    others = dist.split(0 if dist.rank else None)
    groups["nested"] = others and others.split(0, -others.rank)
    return {
        name: group and [check_the_rest(group), check_tree_sum(group)]
        for name, group in groups.items()
    }


@pytest.mark.parametrize(
    ("layout", "local", "cross"),
    [
        (3, [[0, 1, 2]] * 3, [[0], [1], [2]]),
        ("2+1", [[0, 1], [0, 1], [2]], [[0, 2], [1], [0, 2]]),
    ],
)
def test_each_operation_gives_numpys_result_on_each_group(job, layout, local, cross):
    results = job(layout, check_operations, **LIMIT).results
    members = {name: [own[name] and own[name][0] for own in results] for name in results[0]}
    assert members == {
        "world": [[0, 1, 2]] * 3,
        "local": local,
        "cross": cross,
        "split": [[2, 0], [1], [2, 0]],
        "nested": [None, [2, 1], [2, 1]],
    }
    assert len({found[1] for own in results for found in own.values() if found}) == 1


def make_mistakes():
    import numpy as np

    import distinit

    dist = distinit.init(seed=1, collective_timeout=120)
    pair = dist.split(0 if dist.rank else None, name="pair")
    is_odd = dist.rank == 2
    messages = {}

    def attempt(case, call, *arguments, **options):
        try:
            result = call(*arguments, **options)
            if isinstance(result, distinit.Work):
                result.wait()
        except distinit.Error as error:
            messages[case] = str(error)

    if pair is None:
        attempt("no group", distinit.barrier, pair)
        attempt("peer", distinit.send, dist, np.ones(1), 3)
        attempt("read-only", distinit.receive_async, dist, b"text", 1)
    else:
        for case, usual, odd in [
            ("transposed", (1, 2, 3), (1, 3, 2)),
            ("dimensions", (2,), (2, 1)),
            ("empty rows", (2, 0, 1), (2, 0, 2)),
        ]:
            attempt(case, distinit.allgather, pair, np.ones(odd if is_odd else usual))
        attempt("ops", distinit.allreduce_async, pair, np.ones(2), "max" if is_odd else "min")
        gather = distinit.allgather_object if is_odd else distinit.allgather
        attempt("objects", gather, pair, np.ones(2, "uint8"))
        message = distinit.send if is_odd else distinit.receive
        attempt("message", message, pair, np.ones(dist.rank), 1 - pair.rank)
        if is_odd:
            attempt("lines", lambda: distinit.reduce_scatter_sum(pair, np.ones(2)))
        else:
            attempt("lines", lambda: distinit.reduce_scatter_sum(pair, np.ones(2)))

    good = np.ones(3)
    for suffix in ("", "_async"):
        for case, name, usual, odd in [
            ("op", "allreduce", [good], [good, "mean"]),
            ("strided", "allreduce", [good], [np.ones(6)[::2]]),
            ("complex", "reduce_scatter_sum", [good], [good.astype("c8")]),
            ("set", "allgather", [good], [{1}]),
            ("negative", "alltoall", [good], [good, [2, 2, -1]]),
            ("too few", "alltoall", [good], [good, [3]]),
            ("root", "broadcast", [good], [good, "zero"]),
        ]:
            attempt(
                case + suffix, getattr(distinit, name + suffix), dist, *odd if is_odd else usual
            )
    attempt("color", dist.split, -1 if is_odd else 0)
    attempt("key", dist.split, 0, 0.5 if is_odd else 0)
    attempt("pickle", distinit.allgather_object, dist, (lambda: 0) if is_odd else 0)

    # The others start their call only once the rank with the bad argument has gone on.
    if not is_odd:
        distinit.receive(dist, np.empty(1), 2)
    work = distinit.allreduce_async(dist, good, "late" if is_odd else "sum")
    for peer in (0, 1) if is_odd else ():
        distinit.send(dist, np.ones(1), peer)
    attempt("late", work.wait)
    attempt("late again", work.test)

    assert distinit.allreduce(dist, good).tolist() == [3] * 3
    return messages


def test_mistakes_name_the_group_and_the_rank_and_the_job_goes_on(job):
    outcome = job(3, make_mistakes, **LIMIT)
    outsider, first, second = outcome.results
    assert outcome.err == ""
    assert first == second
    assert "joins none" in outsider.pop("no group")
    assert "the peer cannot be 3" in outsider.pop("peer")
    assert "read-only" in outsider.pop("read-only")

    for case, part in {
        "transposed": "[*, 3, 2]",
        "dimensions": "[*, 1]",
        "empty rows": "[*, 0, 2]",
        "ops": "max",
        "objects": "objects",
        "message": "a send and its receive differ",
        "lines": "script.py:",
    }.items():
        message = first.pop(case)
        for expected in ("group 'pair/0'", "rank 1 (", "rank 2 (", part):
            assert expected in message

    assert outsider == first
    of_both_forms = {
        "op": "op cannot be 'mean'",
        "strided": "not contiguous",
        "complex": "a type that distinit lacks",
        "set": "cannot be this set",
        "negative": "cannot be [2, 2, -1]",
        "too few": "1 count for 3 ranks",
        "root": "TypeError",
    }
    expected = of_both_forms | {case + "_async": part for case, part in of_both_forms.items()}
    expected |= {"color": "cannot be -1", "key": "TypeError", "pickle": "pickle"}
    expected |= dict.fromkeys(["late", "late again"], "op cannot be 'late'")
    assert first.keys() == expected.keys()
    for case, part in expected.items():
        assert first[case].startswith("rank 2 (")
        assert part in first[case]


def test_a_job_of_one_raises_a_bad_argument_from_its_work_too(dist):
    work = distinit.allreduce_async(dist, np.ones(1), "mean")
    with pytest.raises(distinit.Error, match="op cannot be 'mean'"):
        work.wait()
    assert distinit.allreduce_async(dist, np.ones(1)).wait().tolist() == [1]
