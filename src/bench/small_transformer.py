"""A transformer of 4 layers and 7M parameters, and micro-batches of 256 tokens for it."""

import resource

import torch

_WORDS = 8192
SAMPLES = 4


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    return torch.nn.Sequential(
        torch.nn.Embedding(_WORDS, 256), *layers, torch.nn.Linear(256, _WORDS)
    )


def make_tokens(micro_batches: int) -> torch.Tensor:
    return torch.randint(_WORDS, (SAMPLES * micro_batches, 65))


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def print_peak_memory() -> None:
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
