"""Models that FSDP2 has sharded, in a loop of the user's own."""

import pytest


def train_sharded(folder, names):
    """Returns the cases with these names, or all. Each gives a fingerprint and other results."""
    import functools
    from pathlib import Path

    import torch
    import torch.distributed.checkpoint as storage
    from torch import nn
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.utils.checkpoint import checkpoint

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    mesh = init_device_mesh("cpu", (dist.size,))
    # The second step of an epoch has 2 of the 5 micro-batches.
    tokens = torch.randint(11, (14, 6))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            # With 2 rows, a third rank's shard is empty.
            layers = nn.Linear(7, 2), nn.Tanh(), nn.Linear(2, 37), nn.Dropout(), nn.Linear(37, 7)
            self.layers, self.norm = nn.Sequential(*layers), nn.BatchNorm1d(6)
            self.unused = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return x + self.layers(self.norm(x))

    class Net(nn.Module):
        def __init__(self, call):
            super().__init__()
            self.embedding, self.head = nn.Embedding(11, 7, padding_idx=-2), nn.Linear(7, 11)
            self.head.weight = self.embedding.weight
            self.blocks, self.call = nn.ModuleList([Block(), Block()]), call

        def forward(self, batch):
            hidden = self.embedding(batch)
            for block in self.blocks:
                hidden = self.call(block, hidden)
            return nn.functional.cross_entropy(self.head(hidden).float().mT, batch.roll(1))

    def make(call=lambda block, x: block(x), wrapped=(0, 1, None), meta=False, **options):
        torch.manual_seed(0)
        with torch.device("meta" if meta else "cpu"):
            model = Net(call)
        for index in wrapped:
            fully_shard(model if index is None else model.blocks[index], **{"mesh": mesh} | options)
        return model

    def train(
        model,
        kind=torch.optim.AdamW,
        clip=None,
        saves=None,
        resumes=None,
        before=lambda *_, **__: None,
        **options,
    ):
        clip = clip or functools.partial(distinit.torch.clip_grad_norm_, dist)
        optimizer = kind(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(tokens, 2, shuffle=True)
        steps = distinit.torch.StepLoader(dist, loader, 5)
        gradients = distinit.torch.GradientSum(dist, model, 5, **options)
        if saves:
            # A later sum makes the loader guess the wrong way of dealing.
            distinit.torch.GradientSum(dist, nn.Linear(1, 1), 5)

        def state():
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optimizer": moments, "steps": steps}

        if resumes:
            partial = storage.DefaultLoadPlanner(allow_partial_load=True)
            storage.load(saved := state(), checkpoint_id=resumes, planner=partial)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )
        losses, norms = [], []
        for epoch in range(steps.epoch, 2):
            for step in steps:
                for batch in gradients.micro_batches(step, stream=""):
                    before(model, is_last=len(losses) % 2 == 1)
                    losses.append(loss := model(batch))
                    (loss / step.size).backward()
                norms.append(clip(model.parameters(), 0.5).item())
                optimizer.step()
            if saves and epoch == 0 and not Path(saves).exists():
                distinit.barrier(dist)
                storage.save(state(), checkpoint_id=saves)
        with torch.no_grad():
            evaluation = distinit.torch.StepLoader(dist, loader, 5)
            tested = [model.eval()(batch) for step in evaluation for batch in step.for_evaluation()]
        sums = [distinit.exact_sum(dist, values) for values in (losses, tested)]
        return [distinit.fingerprint(model.state_dict()), *sums, norms]

    def with_stock_fsdp():
        model = make(mesh=init_device_mesh("cpu", (dist.size,), mesh_dim_names=("stock",)))
        for leaf in range(dist.rank, 12, dist.size)[: 12 // dist.size]:
            distinit.torch.seed_leaf(dist, 0, leaf, stream="")
            (model(tokens[leaf : leaf + 2]) * dist.size).backward()
        return distinit.fingerprint([tensor.grad for tensor in model.parameters()])

    def on_meta_device(initialize):
        model = make(meta=True).to_empty(device="cpu")
        model.blocks[0].unused.detach().fill_(1), model.blocks[1].unused.detach().fill_(1)
        for layer in model.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        with torch.no_grad():
            initialize(model.embedding.weight)
        return train(model)

    def draw_and_edit_rows(weight):
        nn.init.trunc_normal_(weight)
        weight[-2].zero_()
        weight[5, 1:3].fill_(2)
        weight[2:6] *= 0.5
        weight[7:9, 0] = 1

    def with_frozen_layers():
        model = make()
        model.blocks[0].requires_grad_(False), model.blocks[1].layers[0].requires_grad_(False)
        return train(model)

    def with_bfloat16_buffers(model):
        for block in model.blocks:
            for statistic in (block.norm.running_mean, block.norm.running_var):
                statistic.data = statistic.bfloat16()
        return model

    def skip_at_random(block, x):
        return block(x) if torch.rand(()) < 0.5 else x

    def without_sync():
        """As scripts for FSDP2 do, it treats a rank's micro-batches differently."""
        model = with_bfloat16_buffers(make(mp_policy=in_bfloat16))
        return train(model, before=lambda _, is_last: model.set_requires_gradient_sync(is_last))

    def with_teacher():
        """The student is replicated, and no GradientSum has the teacher."""
        teacher = make().requires_grad_(False).eval()
        student = make(lambda block, x: block(x) * teacher(tokens[:2]), wrapped=())
        return train(student)

    def add_noise(parameters, _max_norm):
        for tensor in parameters:
            if tensor.grad is not None:
                tensor.grad += torch.randn_like(tensor) * torch.bernoulli(tensor.detach().sigmoid())
        return torch.ones(())

    def audited():
        """A small part size makes the audit gather the tensors in several parts."""
        distinit._audit._PART_BYTES = 100
        models = make(wrapped=()), make()
        for number, model in enumerate(models):
            distinit.torch.audit_module(distinit.Audit(dist), number, model)
        return [distinit.fingerprint(model.state_dict()) for model in models]

    def with_zero_redundancy():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def partitioned(parameters, rate):
            return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=rate)

        return train(make(wrapped=()), partitioned)

    stream = distinit.RandomStream(dist, "weights")
    in_bfloat16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    recomputed = functools.partial(checkpoint, use_reentrant=False)
    cases = {
        "unsharded": lambda: train(make(wrapped=())),
        "sharded": lambda: train(make(), saves=f"{folder}/saved"),
        "resumed": lambda: train(make(), resumes=f"{folder}/saved"),
        "stock clipping": lambda: train(make(), clip=nn.utils.clip_grad_norm_),
        "fused": lambda: train(make(), functools.partial(torch.optim.AdamW, fused=True)),
        "kept gathered": lambda: train(make(reshard_after_forward=False)),
        "partly sharded": lambda: train(make(wrapped=[1])),
        "ZeroRedundancyOptimizer": with_zero_redundancy,
        "zeros": lambda: train(make(), unused="zeros"),
        "mixed precision": lambda: train(with_bfloat16_buffers(make(mp_policy=in_bfloat16))),
        "bfloat16": lambda: train(make().bfloat16()),
        "recomputed": lambda: train(make(recomputed)),
        "called twice": lambda: train(make(lambda block, x: block(block(x)))),
        "skipped at random": lambda: train(make(skip_at_random)),
        "frozen": with_frozen_layers,
        "drawn by PyTorch": lambda: on_meta_device(draw_and_edit_rows),
        "drawn by a stream": lambda: on_meta_device(lambda w: stream.fill(w, distinit.Normal())),
        "without sync": without_sync,
        "teacher": with_teacher,
        "noise": lambda: train(make(), clip=add_noise),
        "audited": audited,
        "stock FSDP2": with_stock_fsdp,
    }
    return {name: cases[name] for name in names or cases}


def require_same_bits(job, folder, layouts, names=None):
    """Returns the results on one rank, from whose checkpoint all jobs resume."""
    [expected] = job(1, train_sharded, str(folder), names, tries_cases=True).results
    assert {case: result for case, result in expected.items() if "Error" in str(result)} == {}
    control = expected.pop("stock FSDP2")
    for layout in layouts:
        for results in job(layout, train_sharded, str(folder), names, tries_cases=True).results:
            stock = results.pop("stock FSDP2")
            assert len(stock) == len(control)
            assert stock != control
            assert results == expected
    assert expected.pop("resumed")[0] == expected["sharded"][0]
    return expected


def test_the_bits_do_not_follow_the_ranks_as_those_of_stock_fsdp2_do(job, tmp_path):
    names = ["unsharded", "sharded", "resumed", "mixed precision", "skipped at random"]
    results = require_same_bits(job, tmp_path, [3], [*names, "drawn by PyTorch", "stock FSDP2"])
    assert all(norm > 0.5 for norm in results["sharded"][-1])
    assert results.pop("unsharded") == results["sharded"]
    assert len({weights for weights, *_ in results.values()}) == len(results)


@pytest.mark.slow
def test_every_recipe_has_its_own_bits_on_any_layout(job, tmp_path):
    results = require_same_bits(job, tmp_path, [2, 4, "2+1"])
    for case in ("sharded", "stock clipping", "fused", "kept gathered", "partly sharded"):
        assert results.pop(case) == results["unsharded"], case
    assert results.pop("ZeroRedundancyOptimizer") == results["unsharded"]
    assert results.pop("without sync") == results["mixed precision"]
    assert len(set(results["audited"])) == 1
    assert len({weights for weights, *_ in results.values()}) == len(results)


@pytest.mark.slow
def test_there_may_be_more_ranks_than_micro_batches(job, tmp_path):
    require_same_bits(job, tmp_path, [6], ["sharded", "resumed", "called twice", "stock FSDP2"])


def misuse():
    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    mesh = init_device_mesh("cpu", (dist.size,))

    def make(seed=0, **options):
        torch.manual_seed(seed)
        return fully_shard(nn.Linear(4, 4), **{"mesh": mesh} | options)

    def step(model=None, inside=lambda _: None, after=lambda _: None, kind=torch.optim.SGD):
        model = model or make()
        for _ in distinit.torch.GradientSum(dist, model, 4).leaves(0, stream=""):
            model(torch.randn(2, 4)).sum().backward()
            inside(model)
        after(model)
        kind(model.parameters(), 0.1).step()
        return distinit.fingerprint(model.state_dict())

    def drawn_apart():
        model = make()
        torch.manual_seed(dist.rank)
        model.reset_parameters()
        return model

    def add_noise(model, seed):
        torch.manual_seed(seed)
        model.weight.detach().add_(torch.randn_like(model.weight))

    def with_noise_between_steps():
        gradients = distinit.torch.GradientSum(dist, model := make(), 4)
        add_noise(model, dist.rank)
        list(gradients.leaves(0, stream=""))

    def with_a_slice_changed():
        (model := make()).weight.data[1:3].zero_()
        return step(model)

    def with_a_hook():
        model = make()
        model.bias.register_post_accumulate_grad_hook(print)
        return step(model)

    class Delegating(torch.optim.Optimizer):
        def __init__(self, parameters, rate):
            self.inner = torch.optim.SGD(parameters := list(parameters), rate)
            super().__init__(parameters, {})

        def step(self):
            self.inner.step()

    def backward_through(model):
        model(torch.ones(4)).sum().backward()

    def with_another_model():
        other = make()
        return step(inside=lambda _: backward_through(other))

    def with_batch_sampler():
        batches = distinit.torch.BatchSampler(dist, distinit.Sampler(dist, 8, 4, 4), 1)
        return step(), batches

    def use_outside(model, rank=dist.rank):
        if dist.rank == rank:
            model.bias.to_local().sum().backward()

    def after_a_break():
        model = make()
        for _ in distinit.torch.GradientSum(dist, model, 4).leaves(0, stream=""):
            model(torch.randn(2, 4))
            break
        return step(model)

    def in_place(model):
        with torch.no_grad():
            model.weight.add_(1).sub_(1)

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    replicas = init_device_mesh("cpu", (dist.size, 1), mesh_dim_names=("replicas", "shards"))
    fsdp1 = {"device_id": torch.device("cpu"), "use_orig_params": True}
    return {
        "plain": step,
        "delegating": lambda: step(kind=Delegating),
        "noise": with_noise_between_steps,
        "converted": lambda: step(make(seed=dist.rank).double()),
        "hook": with_a_hook,
        "slice": with_a_slice_changed,
        "backward outside": lambda: step(after=backward_through),
        "another model": with_another_model,
        "after a break": after_a_break,
        "made apart": lambda: step(make(seed=dist.rank)),
        "drawn apart": lambda: step(drawn_apart()),
        "Adafactor": lambda: step(kind=torch.optim.Adafactor),
        "own norm": lambda: step(after=lambda model: model.weight.grad.norm().item()),
        "other norm": lambda: step(after=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1, 3)),
        "clipped inside": lambda: step(inside=clip),
        "written": lambda: step(inside=in_place),
        "written through data": lambda: step(inside=lambda model: model.bias.data.add_(1)),
        "used outside": lambda: step(inside=use_outside),
        "stepped inside": lambda: step(inside=lambda m: torch.optim.SGD(m.parameters()).step()),
        "replicas": lambda: step(make(mesh=replicas)),
        "tensor parallel": lambda: step(
            parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
        ),
        "FSDP1": lambda: step(FullyShardedDataParallel(nn.Linear(4, 4), **fsdp1)),
        "BatchSampler": with_batch_sampler,
        "by one rank": lambda: step(inside=lambda model: use_outside(model, rank=1)),
    }


@pytest.fixture(scope="module")
def misused(job):
    return job(2, misuse, tries_cases=True).results


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("made apart", "shards of 'weight' from different values"),
        ("converted", "shards of 'weight' from different values"),
        ("drawn apart", "have drawn different random values"),
        ("noise", "have drawn different random values"),
        ("slice", "a slice of the rows of a sharded tensor of shape [4, 4] was changed in place"),
        ("hook", "'bias' has a hook for its accumulated gradient"),
        ("backward outside", "through a sharded model outside a micro-batch"),
        ("another model", "a sharded model that no GradientSum has"),
        (
            "Adafactor",
            "Adafactor gives other bits for a torch.float32 matrix that is cut into rows",
        ),
        ("own norm", "reduction of a sharded tensor would depend on the number of ranks"),
        ("other norm", "reduction of a sharded tensor would depend on the number of ranks"),
        ("clipped inside", "cannot be clipped inside a micro-batch"),
        ("written", "the sharded parameter 'weight' was written inside a micro-batch"),
        ("written through data", "the sharded parameter 'bias' was written inside a micro-batch"),
        ("used outside", "'bias' got a gradient that did not come through its unit"),
        ("stepped inside", "SGD.step() was called before the gradients of step 0 were summed"),
        ("replicas", "supports FSDP2 on a mesh of one dimension"),
        ("tensor parallel", "apply FSDP2's fully_shard"),
        ("FSDP1", "use FSDP2's fully_shard"),
        ("BatchSampler", "use a StepLoader"),
        ("by one rank", "'bias' got a gradient that did not come through its unit"),
    ],
)
def test_what_would_follow_the_ranks_is_refused(misused, case, message):
    for results in misused:
        assert message in results[case]


def test_neither_a_break_nor_the_trial_of_an_optimizer_changes_a_step(misused):
    for results in misused:
        assert results["delegating"] == results["after a break"] == results["plain"]
        assert "Error" not in results["plain"]
