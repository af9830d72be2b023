"""The time of a step whose tensors are too small to matter, over that of the stock framework.

A fast GPU waits for this time. Both sides take their steps in turn, and the result is the median
ratio of neighbouring steps, with the quartiles.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

STEPS, WARM_UP = 150, 5
# The launcher's variables, which would make the stock Trainer's process join the MPI job.
LAUNCHER_PREFIXES = ("OMPI_", "PMI", "MPI_", "HYDRA_")


def own_loop(micro_batches: int, max_ranks: int | None) -> list[tuple[float, float]]:
    """53 linear layers with BatchNorm, as many as ResNet-50 has, beside plain accumulation."""
    import distinit.torch

    dist = distinit.init(seed=1, deterministic=True)
    nn = torch.nn
    blocks = ((nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU()) for _ in range(53))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    optimizer, inputs = torch.optim.SGD(model.parameters(), 1e-4, foreach=True), torch.randn(8, 4)
    total = distinit.torch.GradientSum(
        dist, model, micro_batches, overlap=True, max_ranks=max_ranks
    )

    def seconds_of(make_loop: Callable[[int], Iterable[int]], argument: int) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        for _ in make_loop(argument):
            model(inputs).sum().backward()
        optimizer.step()
        return time.perf_counter() - start

    return [
        (seconds_of(total.leaves, step), seconds_of(range, micro_batches)) for step in range(STEPS)
    ]


def train_llama(trainer_class: Any, after_step: Callable[[float], None], **options: Any) -> None:
    """A Llama of 32 tiny layers. `after_step` gets each step's seconds, and is not timed."""
    import transformers

    class Clock(transformers.TrainerCallback):
        start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step(time.perf_counter() - self.start)
            self.start = time.perf_counter()

    torch.set_num_threads(1)
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (10_000, 4))]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        trainer = trainer_class(model, args, train_dataset=samples, callbacks=[Clock()], **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def under_trainer() -> list[tuple[float, float]]:
    """One micro-batch a rank. Each rank has a child process that runs the stock Trainer."""
    import distinit.transformers

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)
    }
    if dist.size > 1:
        port = distinit.broadcast_object(dist, 20_000 + os.getpid() % 10_000)
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        variables |= {"RANK": str(dist.rank), "LOCAL_RANK": str(dist.rank)}
        variables |= {"WORLD_SIZE": str(dist.size), "LOCAL_WORLD_SIZE": str(dist.size)}
    pairs = []
    command, pipe = [sys.executable, __file__, "stock-trainer"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as stock:

        def let_stock_run(seconds: float) -> None:
            assert stock.stdout is not None
            print(file=stock.stdin, flush=True)
            pairs.append((seconds, float(stock.stdout.readline())))

        train_llama(distinit.transformers.Trainer, let_stock_run, micro_batches=dist.size)
    return pairs


def under_stock_trainer() -> None:
    """It takes a step for each line of its input, and prints the step's seconds."""
    import transformers

    def report_and_wait(seconds: float) -> None:
        print(seconds, flush=True)
        sys.stdin.readline()

    sys.stdin.readline()
    train_llama(transformers.Trainer, report_and_wait)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("loop", "trainer", "stock-trainer"))
    parser.add_argument("--micro-batches", type=int, default=1, help="of the own loop")
    parser.add_argument("--max-ranks", type=int, help="of the own loop")
    options = parser.parse_args()
    if options.work == "stock-trainer":
        return under_stock_trainer()
    is_loop = options.work == "loop"
    pairs = own_loop(options.micro_batches, options.max_ranks) if is_loop else under_trainer()

    import distinit

    if distinit.init().rank == 0:
        pairs = pairs[WARM_UP:]
        low, ratio, high = statistics.quantiles(ours / stock for ours, stock in pairs)
        extra = statistics.median(ours - stock for ours, stock in pairs)
        print(f"{ratio:.2f} ({low:.2f}-{high:.2f}), {1000 * extra:.2f} ms more")
    return None


if __name__ == "__main__":
    main()
