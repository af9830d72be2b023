"""A training step on one GPU, over plain accumulation with PyTorch's deterministic kernels.

The last line has the ratios. The status is 1 if one with `max_ranks=1` misses its target, and 77 if
there is no GPU. With `--toy` it runs tiny inputs on the CPU, only to show that the script works.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import distinit

dist = distinit.init(seed=1, deterministic=True)

import torch  # noqa: E402

import distinit.torch  # noqa: E402

TARGET, SKIPPED = 1.02, 77
ROUNDS, STEPS_OF_A_ROUND = 5, 2
DEVICE = distinit.torch.device(dist)

# A model, and a function that computes the loss of one micro-batch.
Work = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def gpt2(is_toy: bool) -> Work:
    import transformers

    config = transformers.GPT2Config(n_layer=1 if is_toy else 12, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (1, 8) if is_toy else (8, 1024))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def resnet50(is_toy: bool) -> Work:
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn((2, 3, 32, 32) if is_toy else (128, 3, 224, 224))
    images, labels = (
        images.to(memory_format=torch.channels_last),
        torch.randint(1000, [len(images)]),
    )
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def llama(is_toy: bool) -> Work:
    """The shape of Llama 3.2 1B, with weights of bfloat16."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256 if is_toy else 128_256,
        hidden_size=2048,
        intermediate_size=64 if is_toy else 8192,
        num_hidden_layers=1 if is_toy else 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    tokens = torch.randint(config.vocab_size, (1, 8 if is_toy else 4096))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def ratios_of(work: Work, micro_batches: int) -> dict[str, float]:
    """Our median times over the peer's, with `max_ranks=1` and with a leaf for each micro-batch."""
    model, loss_of = work
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    loops: dict[str, Callable[[int], Iterable[int]]] = {"plain": lambda _: range(micro_batches)}
    for name, max_ranks in {"max_ranks=1": 1, "default": None}.items():
        if max_ranks or micro_batches > 1:
            total = distinit.torch.GradientSum(
                dist, model, micro_batches, overlap=True, max_ranks=max_ranks
            )
            loops[name] = functools.partial(total.leaves, stream="")
    steps = itertools.count()

    def seconds_of(loop: Callable[[int], Iterable[int]]) -> float:
        """The steps follow each other without a wait, so that a host that falls behind shows."""
        start = time.perf_counter()
        for step in itertools.islice(steps, STEPS_OF_A_ROUND):
            for _ in loop(step):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                    loss = loss_of()
                (loss / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    # The order is reversed in every other round, and the first round only warms up.
    orders = itertools.islice(itertools.cycle([list(loops), list(loops)[::-1]]), 1 + ROUNDS)
    rounds = [{name: seconds_of(loops[name]) for name in order} for order in orders][1:]
    return {
        name: statistics.median(times[name] / times["plain"] for times in rounds)
        for name in loops
        if name != "plain"
    }


def main() -> int:
    models = {make.__name__: make for make in (gpt2, resnet50, llama)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.toy:
        print("its PyTorch has no working CUDA")
        return SKIPPED
    try:
        with DEVICE:
            work = models[options.model](options.toy)
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed")
        return SKIPPED

    one, four = ratios_of(work, 1)["max_ranks=1"], ratios_of(work, 4)
    print(
        f"{one:.3f} with 1 micro-batch; with 4, {four['max_ranks=1']:.3f} for max_ranks=1 and"
        f" {four['default']:.3f} by default. The target is {TARGET}"
    )
    return int(max(one, four["max_ranks=1"]) > TARGET and not options.toy)


if __name__ == "__main__":
    sys.exit(main())
