"""The norm of `distinit.torch.clip_grad_norm_`. test_sharded.py has it on shards."""

import math
from fractions import Fraction

import pytest
import torch

import distinit.torch


def with_gradients(*gradients):
    parameters = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(4))
def test_the_norm_is_accurate_and_ignores_the_order(dist, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    scale = 1.0 if dtype == torch.float16 else [1e-25, 1e-3, 1, 1e25][seed]
    values = (torch.randn(3001, generator=generator).pow(3) * scale).to(dtype)
    shuffled = values[torch.randperm(len(values), generator=generator)]
    norm = distinit.torch.clip_grad_norm_(dist, with_gradients(values), math.inf)
    exact = math.sqrt(sum(Fraction(value) ** 2 for value in values.tolist()))
    assert norm.item() == pytest.approx(exact, rel=2e-7, abs=0)
    assert norm == distinit.torch.clip_grad_norm_(dist, with_gradients(shuffled), math.inf)


def test_the_norm_has_known_bits(dist):
    values = distinit.RandomStream(7, "norm").fill(
        torch.empty(2**20 + 5, dtype=torch.float64), distinit.Normal()
    )
    norm = distinit.torch.clip_grad_norm_(dist, with_gradients(values, values[:9].float()), 1)
    assert norm.item().hex() == "0x1.004b5551bd221p+10"


def test_it_clips_as_pytorch_does(dist):
    gradients = torch.tensor([3.0, -4.0]), torch.empty(0, 2), torch.tensor(12.0)
    ours, stock = with_gradients(*gradients), with_gradients(*gradients)
    ours.append(torch.nn.Parameter(torch.ones(2)))
    assert distinit.torch.clip_grad_norm_(dist, iter(ours), 2) == 13
    torch.nn.utils.clip_grad_norm_(stock, 2)
    assert [p.grad.tolist() for p in ours[:3]] == [p.grad.tolist() for p in stock]
    assert distinit.torch.clip_grad_norm_(dist, [], 1) == 0


def test_an_infinity_or_a_nan_reaches_the_norm(dist):
    for value in (-math.inf, math.nan):
        parameters = with_gradients(torch.ones(3), torch.tensor([1, value]))
        assert str(distinit.torch.clip_grad_norm_(dist, parameters, 1).item()) == str(abs(value))
    with pytest.raises(distinit.Error, match="max_norm cannot be -1"):
        distinit.torch.clip_grad_norm_(dist, parameters, -1)
