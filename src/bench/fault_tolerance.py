"""What spot checks and background saves cost a training of the small transformer.

Both sides of each comparison take their steps in turn, in one job.
"""

import argparse
import statistics
import tempfile
import time

import torch
from small_transformer import loss_of, make_model, make_tokens

import distinit.torch

ROUNDS, SPOT_CHECK_INTERVAL = 15, 100


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    dist = distinit.init(seed=1, deterministic=True, spot_check=SPOT_CHECK_INTERVAL)
    model = make_model()
    distinit.torch.broadcast_parameters(dist, model)
    optimizer = torch.optim.AdamW(model.parameters())
    gradients = distinit.torch.GradientSum(dist, model, dist.size, overlap=True)

    def seconds_of_step(number: int) -> float:
        distinit.barrier(dist)
        start = time.perf_counter()
        for _ in gradients.leaves(number):
            loss_of(model, make_tokens(1)).backward()
        optimizer.step()
        return time.perf_counter() - start

    # The step before each multiple of the interval is checked, and the one before that is not.
    ends = range(SPOT_CHECK_INTERVAL, (ROUNDS + 1) * SPOT_CHECK_INTERVAL, SPOT_CHECK_INTERVAL)
    seconds_of_step(0)
    pairs = [(seconds_of_step(end - 2), seconds_of_step(end - 1)) for end in ends]
    costs = [100 * (checked / plain - 1) / SPOT_CHECK_INTERVAL for plain, checked in pairs]

    state = {"model": model, "optimizer": optimizer}
    with tempfile.TemporaryDirectory(dir=".") as own_folder:
        folder = distinit.broadcast_object(dist, own_folder)
        savers = [
            distinit.torch.Checkpoints(dist, f"{folder}/{kind}", state, background=kind)
            for kind in (True, False)
        ]

        def stall_of(saver: distinit.torch.Checkpoints, step: int) -> float:
            distinit.barrier(dist)
            start = time.perf_counter()
            saver.save(step)
            seconds = time.perf_counter() - start
            saver.wait()
            return seconds

        stalls = [[stall_of(saver, step) for saver in savers] for step in range(ROUNDS + 1)][1:]
        for saver in reversed(savers):
            saver.close()
    if dist.rank == 0:
        print(f"spot_check={SPOT_CHECK_INTERVAL} costs {summary(costs)} percent of the time")
        print(
            f"a background save stalls for {summary([a / b for a, b in stalls])} of a blocking one"
        )


def summary(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


if __name__ == "__main__":
    main()
