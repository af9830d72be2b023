"""PyTorch's less common tensors are read rightly or refused, and never taken for empty ones."""

import pytest
import torch

import distinit
import distinit.torch


class Wrapper(torch.Tensor):
    """As quantization and sharding libraries make them."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return cls(operator(arguments[0].inner, *arguments[1:], **(options or {})))


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


WITHOUT_VALUES = {
    "wrapper": lambda: Wrapper(torch.ones(4)),
    "freed": freed,
    "fake": fake,
    "meta": lambda: torch.ones(4, device="meta"),
    "lazy": lambda: torch.nn.LazyLinear(4).weight,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(4)], layout=torch.jagged),
}


@pytest.mark.parametrize("make", WITHOUT_VALUES.values(), ids=WITHOUT_VALUES)
def test_a_tensor_without_plain_memory_is_refused_by_every_call(dist, make):
    for call in (
        distinit.fingerprint,
        lambda tensor: distinit.Audit(dist).replicated(0, "", {"odd": tensor}),
        lambda tensor: distinit.exact_sum(dist, tensor),
        lambda tensor: distinit.allreduce_sum(dist, tensor),
        lambda tensor: distinit.broadcast(dist, tensor),
        lambda tensor: distinit.TreeSum(dist, 1, 4).add(0, tensor),
        lambda tensor: distinit.RandomStream(0, "").fill(tensor, distinit.Normal()),
    ):
        with pytest.raises(distinit.Error, match=r"rank 0.*cannot use the tensor"):
            call(make())


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(distinit.Error, match=r"torch\.func"):
        torch.vmap(distinit.fingerprint)(torch.ones(2, 2))


@pytest.mark.slow
def test_weights_at_odd_addresses_are_broadcast_and_hashed(job):
    def rank():
        import torch

        import distinit

        dist = distinit.init(seed=1)
        model = torch.nn.Linear(2, 2, bias=False)
        # As safetensors maps them from a file whose header has an odd length.
        model.weight.data = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(
            2, 2
        )
        model.weight.data += dist.rank + 1
        distinit.torch.broadcast_parameters(dist, model)
        assert model.weight.data_ptr() % 4 != 0
        return distinit.fingerprint(model.weight)

    assert job(2, rank).results == [distinit.fingerprint(torch.ones(4))] * 2


def test_an_optimizers_state_has_a_fingerprint():
    def state_after(steps, **options):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.named_parameters(), **options)
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        return distinit.fingerprint(optimizer.state_dict())

    assert state_after(2) == state_after(2)
    assert len({state_after(2), state_after(3), state_after(2, weight_decay=0.5)}) == 3


def test_exact_sum_takes_tensors_of_any_real_type(dist):
    assert distinit.exact_sum(dist, torch.tensor([2**53 + 1, -(2**53)])) == 1
    assert distinit.exact_sum(dist, [torch.tensor(2**53 + 1), torch.tensor(-(2**53))]) == 1
    assert distinit.exact_sum(dist, torch.tensor([256, 1, 1], dtype=torch.bfloat16)) == 258


def test_autograd_sees_every_write(dist):
    def finish(out):
        total = distinit.TreeSum(dist, 1, 2)
        total.add(0, torch.zeros(2))
        total.finish(out)

    for write in (
        lambda out: distinit.RandomStream(0, "").fill(out, distinit.Normal()),
        lambda out: distinit.broadcast(dist, out),
        lambda out: distinit.allreduce_sum(dist, out),
        finish,
    ):
        saved = torch.ones(2)
        loss = (torch.ones(2, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            write(torch.ones(2))


@pytest.mark.parametrize(
    ("earlier", "tf32", "precision"),
    [
        ("pass", None, "highest"),
        ("torch.set_float32_matmul_precision('high')", True, "high"),
    ],
)
@pytest.mark.slow
def test_tf32_is_off_or_allowed_in_one_consistent_state(job, earlier, tf32, precision):
    def rank(earlier, options):
        import os

        import torch

        import distinit

        exec(earlier)
        distinit.init(seed=1, deterministic=True, **options)
        backends = torch.backends
        switches = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)
        allowed = [switch.fp32_precision == "tf32" for switch in switches]
        allowed += [backends.cudnn.allow_tf32, "NVIDIA_TF32_OVERRIDE" not in os.environ]
        return [torch.get_float32_matmul_precision(), allowed]

    outcome = job(None, rank, earlier, {"tf32": True} if tf32 else {})
    assert outcome.results == [[precision, [bool(tf32)] * 5]]


@pytest.mark.parametrize(
    "earlier",
    ["torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"],
)
@pytest.mark.slow
def test_a_request_for_tf32_before_init_is_refused_under_deterministic(job, earlier):
    def rank(earlier):
        import torch  # noqa: F401

        import distinit

        exec(earlier)
        distinit.init(seed=1, deterministic=True)

    assert "tf32=True" in job(None, rank, earlier, status=None).err
