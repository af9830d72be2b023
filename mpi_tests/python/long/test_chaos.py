"""A training under Trainer loses ranks and hosts at random moments, and ends with the same bits.

Each run meets all five faults. CHAOS_SEEDS is the number of unsharded runs under `distinit run`.
"""

import os
import socket
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SETTINGS = {"PYTHONHASHSEED": 0, "DISTINIT_SPOT_CHECK": 2, "DISTINIT_COLLECTIVE_TIMEOUT": 10}


@pytest.fixture(scope="module")
def undisturbed(run, tmp_path_factory):
    def train(*options, is_faulty=False):
        folder = tmp_path_factory.mktemp("undisturbed")
        if is_faulty:
            (folder / f"faulty-{socket.gethostname()}").touch()
        run([sys.executable, HERE / "chaos_training.py", folder, *options])
        return (folder / "result").read_text()

    results = {(): train(), ("sharded",): train("sharded")}
    assert train(is_faulty=True) != results[()]
    return results


@pytest.mark.parametrize(
    ("launcher", "options", "seed"),
    [
        *(("run", (), seed) for seed in range(int(os.environ.get("CHAOS_SEEDS", "3")))),
        ("run", ("sharded",), 20),
        ("torchrun", (), 22),
        ("torchrun", ("sharded",), 23),
    ],
)
def test_the_result_is_that_of_one_undisturbed_rank(
    run, on_mpich, own_network, undisturbed, tmp_path, launcher, options, seed
):
    director = tmp_path / "director"
    director.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{HERE}/chaos_director.py" "$@"\n')
    director.chmod(0o755)
    variables = own_network | SETTINGS | {"MPIRUN": director}
    variables |= on_mpich if launcher == "torchrun" else {}
    command = [HERE.parents[2] / "scripts/on-hosts", "2,1,1", launcher, str(seed), tmp_path]
    outcome = run([*command, *options], variables=variables, timeout=900)
    assert (tmp_path / "result").read_text() == undisturbed[options]
    assert outcome.out.count("after step") == (6 if launcher == "torchrun" else 5)
    if launcher == "run":
        log = (tmp_path / "log").read_text()
        assert "which does not answer" in log
        assert log.count("the training goes on with step") >= 5
    else:
        assert "the job has 4 ranks again" in outcome.out
