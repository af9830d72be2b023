"""The example that combines tensor and data parallelism."""

import re
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "docs/examples/tensor_parallel.py"


def test_it_learns_and_gives_one_model_on_two_and_on_three_replicas(run, build):
    def train(ranks, seed):
        launch = [build / "mpi_tests/bin/launch", str(ranks)]
        settings = ["env", f"DISTINIT_SEED={seed}", "PYTHONHASHSEED=0"]
        outcome = run([*launch, *settings, sys.executable, EXAMPLE], timeout=900)
        [fingerprint] = re.findall("fingerprint ([0-9a-f]{32})", outcome.out)
        return fingerprint, [float(loss) for loss in re.findall(r"loss (\S+)", outcome.out)]

    fingerprint, losses = train(4, seed=1)
    assert losses[-1] < losses[0] / 4
    assert train(6, seed=1) == (fingerprint, losses)
    assert train(2, seed=2)[0] != fingerprint
