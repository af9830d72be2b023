"""PyTorch's tensors and GradientSum on groups. Importing PyTorch is slow, so one job does all."""


def use_groups():
    import gc

    import torch

    import distinit.torch

    dist = distinit.init(seed=1, collective_timeout=200)
    group = dist.split(min(dist.rank, 1))
    results = {}

    def require_equal(found, expected):
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    for dtype in (torch.bfloat16, torch.int32):
        parts = [(torch.arange(12).reshape(2, 6).T + rank).to(dtype) for rank in range(3)]
        own, total = parts[dist.rank], sum(parts)
        require_equal(distinit.allgather(dist, own), torch.cat(parts))
        require_equal(distinit.allgather(dist, own[:, :0]), torch.cat(parts)[:, :0])
        require_equal(distinit.allgather(dist, own[:0]), own[:0])
        require_equal(distinit.reduce_scatter_sum(dist, own), total.chunk(3)[dist.rank])
        blocks = [part.chunk(3)[dist.rank] for part in parts]
        require_equal(distinit.alltoall_async(dist, own).wait(), torch.cat(blocks))

        # These are transposed, so they go through a copy, which is written back once.
        reduced, received = own.clone(), own.clone()
        assert not reduced.is_contiguous()
        work = distinit.allreduce_async(dist, reduced)
        while not work.test():
            pass
        require_equal(reduced, total)
        reduced.zero_()
        assert work.wait() is reduced
        assert not reduced.any()
        distinit.send_async(dist, own, (dist.rank + 1) % 3)
        require_equal(distinit.receive(dist, received, (dist.rank - 1) % 3), parts[dist.rank - 1])

    tree = distinit.TreeSum(dist, 3, 3, torch.bfloat16)
    tree.add(dist.rank, torch.arange(3).bfloat16())
    require_equal(tree.finish_scatter(), torch.tensor([3 * dist.rank]).bfloat16())

    def train(leaves, stream):
        torch.manual_seed(dist.rank if group.rank else 0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        distinit.torch.broadcast_parameters(group, model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        samples = torch.linspace(-1, 1, 6 * 8).reshape(leaves, -1, 8).sin()
        gradients = distinit.torch.GradientSum(group, model, leaves)
        for step in range(3):
            for leaf in gradients.leaves(step, stream=stream):
                model(samples[leaf]).square().mean().backward()
            optimizer.step()
            distinit.torch.audit_module(distinit.Audit(group), step, model)
        return distinit.fingerprint(model.state_dict())

    results["model"] = train(6, "a")
    results["other leaves"] = train(3, "a")

    def error_of_step(outside):
        model = torch.nn.Linear(1, 1)
        distinit.torch.broadcast_parameters(group, model)
        extra = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([*model.parameters(), extra], lr=0.1)
        # The comparisons belong to the sum that runs, and not to the module's first.
        distinit.torch.GradientSum(dist, model, 2)
        try:
            for _ in distinit.torch.GradientSum(group, model, 2).leaves(0, stream="b"):
                model(torch.ones(1)).backward()
            extra.grad = torch.full((1,), float(outside))
            optimizer.step()
        except distinit.Error as error:
            return str(error)

    results["same outside"] = error_of_step(group.size)
    results["other outside"] = error_of_step(dist.rank)

    # A comparison on the world would wait for rank 0, which waits for the message.
    data = torch.utils.data.TensorDataset(torch.ones(3))
    if dist.rank == 0:
        distinit.receive(dist, torch.empty(1), 1)
    else:
        distinit.torch.SeededDataset(dist, torch.utils.data.Subset(data, [dist.rank]))
    if dist.rank == 1:
        distinit.send(dist, torch.ones(1), 0)
    results["subset"] = error_of_step(0)

    # A split frees the communicators of the groups that were dropped.
    comm = dist.split(dist.rank % 2).comm
    gc.collect()
    dist.split(0)
    results["comm"] = comm.allgather(dist.rank)
    return results


def test_tensors_keep_their_kind_and_gradients_their_bits_on_groups_of_any_size(job):
    alone, first, second = job(3, use_groups, timeout=900).results
    assert [own.pop("comm") for own in (alone, first, second)] == [[0, 2], [1], [0, 2]]
    assert first == second
    assert alone["model"] == first["model"] != first["other leaves"] == alone["other leaves"]
    assert alone["same outside"] is alone["other outside"] is alone["subset"] is None
    assert first["same outside"] is None
    for case, part in [("other outside", "outside the GradientSum's"), ("subset", "Subset that")]:
        assert "in group 'world/1'" in first[case]
        assert part in first[case]
