"""`distinit run --max-restarts`."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ENVIRONMENT

ON_HOSTS = Path(__file__).parents[2] / "scripts/on-hosts"
# Each start does what its argument says. The file "starts" counts them.
JOB = """
import os, signal, sys, time, distinit
dist = distinit.init(seed=1)
with open("starts", "a+") as file:
    file.seek(0)
    action = sys.argv[1:][len(file.readlines())]
    places = distinit.allgather_object(dist, dist.host + "".join(gpu.uuid for gpu in dist.gpus))
    if dist.rank == 0:
        print(*places, file=file)
distinit.barrier(dist)
if dist.rank == dist.size - 1:
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "sleep":
        open("asleep", "w").close()
        time.sleep(60)
    if action == "blame":
        distinit._core.report_faulty_rank(dist.rank, "".join(gpu.uuid for gpu in dist.gpus))
    if action != "succeed":
        sys.stderr.write("a line without an end, \\036and a stray mark")
        raise ValueError(f"{action}\\nat {time.time()}")
distinit.barrier(dist)
"""


def command_for(build, restarts, *words):
    return [build / "bin/distinit", "run", "--max-restarts", str(restarts), *words]


def program_in(folder, *actions):
    (folder / "job.py").write_text(JOB)
    return [sys.executable, "job.py", *actions]


def starts_in(folder):
    return [line.split() for line in (folder / "starts").read_text().splitlines()]


def test_a_job_is_started_again_until_it_fails_twice_alike(run, build, tmp_path):
    program = program_in(tmp_path, "kill", "first", "second", "second", "succeed")
    outcome = run(command_for(build, 9, "-n", "2", *program), cwd=tmp_path, status=1)
    assert len(starts_in(tmp_path)) == 4
    assert "with status 137: signal 9 ended a rank\n  Restart 1 of 9 on 2 ranks" in outcome.err
    assert "with status 1: ValueError: first\n  Restart 2 of 9" in outcome.err
    assert outcome.err.endswith("since it has failed twice at that point in the same way\n")
    assert "distinit-event" not in outcome.err
    assert "\036and a stray mark" in outcome.err


def test_the_number_of_restarts_is_limited(run, build, tmp_path):
    command = command_for(build, 1, "-n", "1", *program_in(tmp_path, "a", "b", "succeed"))
    assert run(command, cwd=tmp_path, status=1).err.endswith("since --max-restarts is 1\n")
    assert "cannot be -1" in run(command_for(build, -1, "-n", "1", "true"), status=2).err


@pytest.mark.parametrize("request_to_end", [signal.SIGTERM, signal.SIGUSR1])
def test_a_job_that_the_user_has_ended_is_not_started_again(build, tmp_path, request_to_end):
    command = command_for(build, 3, "-n", "1", *program_in(tmp_path, "sleep", "succeed"))
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdin=subprocess.DEVNULL) as job:
        deadline = time.monotonic() + 60
        while not (tmp_path / "asleep").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        job.send_signal(request_to_end)
        assert job.wait(60) != 0
    assert len(starts_in(tmp_path)) == 1


def test_a_faulty_gpu_is_left_out(run, build, four_gpus, tmp_path):
    command = command_for(build, 1, "-n", "3", *program_in(tmp_path, "blame", "succeed"))
    outcome = run(command, cwd=tmp_path, variables=four_gpus | {"DISTINIT_GPUS": "2,1,0"})
    first, second = starts_in(tmp_path)
    assert sorted(second) == sorted(first[:2])
    assert f"without {first[2][first[2].index('GPU-') :]}, which computed wrongly" in outcome.err


def test_a_faulty_host_and_a_silent_one_are_left_out_and_a_spare_one_steps_in(
    run, build, launch, own_network, tmp_path
):
    launch("1+1", "true")
    launcher = tmp_path / "launcher"
    # The job needs three of the five slots. node3 cannot be reached from the start.
    command = " ".join(map(str, command_for(build, 1, "-n", "3")))
    launcher.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\nunset MPIRUN; rm -r /run/on-hosts/node3/shm\n'
        f'exec {command} "$@"\n'
    )
    launcher.chmod(0o755)
    outcome = run(
        [ON_HOSTS, "1,2,1,1", *program_in(tmp_path, "blame", "succeed")],
        cwd=tmp_path,
        variables=own_network | {"MPIRUN": launcher},
    )
    assert starts_in(tmp_path) == [["node0", "node1", "node1"], ["node0", "node2"]]
    assert "without node1, which computed wrongly, and node3, which does not answer" in outcome.err
