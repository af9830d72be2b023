"""`distinit run`, as the Python package has it."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ENVIRONMENT

RUN = [sys.executable, "-m", "distinit", "run"]
ON_HOSTS = Path(__file__).parents[2] / "scripts/on-hosts"

JOB = """
import distinit, os, sys
dist = distinit.init(seed=1, gpus="none")
seen = distinit.allgather_object(dist, [dist.host, os.environ.get("DISTINIT_BIND"), *sys.argv[1:]])
if dist.rank == 0:
    print(seen)
"""


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def flags_for(run, build, tmp_path):
    """What a launcher that calls itself `version` is given before the program, or the error."""

    def ask(words, version="HYDRA", status=0, **variables):
        mpirun = executable(
            tmp_path / "mpirun", f'[ "$1" = --version ] && set {version}; printf "%s\\n" "$*"'
        )
        command = [build / "bin/distinit", "run", *words.split(), "true"]
        outcome = run(command, variables={"MPIRUN": mpirun, **variables}, status=status)
        return outcome.out.removesuffix(" /bin/sh -c exec true\n") or outcome.err

    return ask


def test_more_ranks_than_cores_get_the_arguments_and_the_environment(run, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    ranks, words = min(len(os.sched_getaffinity(0)) + 1, 9), ["-n", ":", "--mca", "a 'b", "$HOME"]
    variables = {"DISTINIT_BIND": "none"}
    out = run([*RUN, "-np", str(ranks), "job.py", *words], cwd=tmp_path, variables=variables).out
    assert out == f"{[[os.uname().nodename, 'none', *words]] * ranks}\n"


@pytest.mark.parametrize(("own", "seen"), [(None, "0\n"), (7, "7\n")])
def test_the_hash_seed_is_fixed_unless_the_user_has_set_it(run, own, seen):
    command = [*RUN, "-n", "1", "printenv", "PYTHONHASHSEED"]
    assert run(command, variables={"PYTHONHASHSEED": own}).out == seen


def test_the_exit_status_and_torchruns_variables_are_passed_on(run, tmp_path):
    # Without ssh, as in many containers.
    run([*RUN, "-n", "1", "/bin/sh", "-c", "exit 3"], status=3, variables={"PATH": tmp_path})
    # A file of the user's must not take the place of a module that the command needs.
    (tmp_path / "signal.py").write_text("raise SystemExit(9)")
    command = [sys.executable, "-P", *RUN[1:], "--standalone", "--nproc-per-node=2", "--torch"]
    out = run([*command, "printenv", "RANK"], cwd=tmp_path).out
    assert sorted(out.split()) == ["0", "1"]


def test_our_error_is_the_last_output_of_a_failed_job(run):
    script = "import distinit; distinit.init(seed=1, gpus='none'); raise ValueError('my fault')"
    error = run([*RUN, "-n", "2", sys.executable, "-c", script], status=1).err
    assert error.endswith("ValueError: my fault\n")


def test_only_a_banner_about_the_status_after_our_error_is_left_out(run, build, tmp_path):
    border = "-" * 74 + "\n"
    status = (
        f"{border}mpirun detected that one or more processes exited with non-zero status.\n{border}"
    )
    kept = (
        f"{status}50%\rdistinit: error: mine\n{border}3 non-zero gradients\n{border}--- A table\n"
    )
    (tmp_path / "stderr").write_text(f"{kept}{status}{border}unclosed")
    script = '[ "$1" = --version ] && exec echo Open MPI; dd bs=7 status=none <stderr >&2; exit 3'
    variables = {"MPIRUN": executable(tmp_path / "mpirun", script)}
    command = [build / "bin/distinit", "run", "-n", "1", "true"]
    shown = run(command, cwd=tmp_path, variables=variables, status=3).err
    assert shown == f"{kept}{border}unclosed".replace("\r", "\n")


def test_the_job_outlives_the_reader_of_its_stderr(tmp_path):
    script = "echo early >&2; sleep 1.5; echo late >&2; touch finished"
    command = ["timeout", "60", *RUN, "-n", "1", "sh", "-c", script]
    with subprocess.Popen(command, env=ENVIRONMENT, cwd=tmp_path, stderr=subprocess.PIPE) as job:
        job.stderr.close()
    assert job.returncode == 0
    assert (tmp_path / "finished").exists()


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_signal_reaches_each_rank_and_leaves_it_time(tmp_path, name):
    handler = "sleep 1.5; mktemp got.XXXXXX; exit 0"
    script = f"trap '{handler}' {name}; echo ready; while :; do sleep 0.1; done"
    command = ["timeout", "--foreground", "60", *RUN, "-n", "2", "sh", "-c", script]
    with subprocess.Popen(command, env=ENVIRONMENT, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() + job.stdout.readline() == b"ready\nready\n"
        launcher = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
        os.kill(int(launcher), signal.Signals[f"SIG{name}"])
        job.communicate()
    assert job.returncode == 0
    assert len(list(tmp_path.glob("got.*"))) == 2


def test_a_host_file_places_the_ranks_and_the_environment_reaches_them(run, launch, tmp_path):
    launch("1+1", "true")
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbfnode2 slots=1\r\n\r\n# down: node0\r\nnode1:8\r\n"
    )
    # It stands in for the launcher on the head of three hosts, whose ssh drops DISTINIT_*.
    head = executable(
        tmp_path / "head", '[ "$1" = --version ] && exit; shift 2; unset MPIRUN; exec "$@"'
    )
    if "HYDRA" in run([*RUN, "-n", "1", "env"]).out:
        pytest.skip("Hydra would need to be told of the mock for ssh")
    variables = {"MPIRUN": head, "DISTINIT_BIND": "none"}
    variables |= dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"])
    command = [ON_HOSTS, "1,1,1", *RUN, "-n", "3", "--hostfile", "hosts", "job.py"]
    out = run(command, cwd=tmp_path, variables=variables).out
    assert out == f"{[[host, 'none'] for host in ('node2', 'node1', 'node1')]}\n"


def test_each_spelling_becomes_the_launchers_flags(flags_for):
    for words, flags in {
        "--num-proc 2": "-n 2",
        "--nproc_per_node 4": "-n 4",
        "-H a:2,b:2": "-hosts a:2,b:2 -n 4",
        "-np 3 -host a:2,b:2,c:2": "-hosts a:2,b:1 -n 3",
        "-n 5 --hosts a,b": "-hosts a:3,b:2 -n 5",
        "-n 2 --nnodes=2 -H head:0,a": "-hosts a:2 -n 2",
        "-H a,b,A": "-hosts a:2,b:1 -n 3",
        "--nproc-per-node 3 -H a:1,b --": "-hosts a:3,b:3 -n 6",
    }.items():
        assert flags_for(words) == flags
    assert flags_for("-n 9", "Open MPI") == "-n 9 --bind-to none --oversubscribe"
    in_job = flags_for("--nproc-per-node 4", "Open MPI", SLURM_JOB_ID=1, MINE="secret")
    assert in_job.startswith("--map-by ppr:4:node:OVERSUBSCRIBE --bind-to none -x ")
    assert "-x MINE " in in_job
    assert "secret" not in in_job and "SLURM" not in in_job


def test_any_hosts_get_exactly_the_ranks_that_were_asked_for(flags_for):
    draw = random.Random(0)
    for _ in range(15):
        slots = {f"h{i}": draw.choice([None, 1, 2, 5]) for i in range(draw.randint(1, 4))}
        ranks = draw.randint(1, 12 if None in slots.values() else sum(slots.values()))
        hosts = ",".join(f"{name}:{count}" if count else name for name, count in slots.items())
        _, given, _, total = flags_for(f"-n {ranks} -H {hosts}").split()
        placed = {name: int(n) for name, n in (entry.split(":") for entry in given.split(","))}
        assert sum(placed.values()) == int(total) == ranks
        assert all(0 < count <= (slots[name] or ranks) for name, count in placed.items())


def test_bad_input_is_refused_with_its_remedy(flags_for):
    for words, message in {
        "": "say how many ranks",
        "-n 0": "-n cannot be 0",
        "--nproc-per-node gpu": "cannot be 'gpu'; use a whole number",
        "-n 5 -H a:2,b:2": "the hosts have 4 slots",
        "-H a:x": "an entry of -H is 'a:x'",
        "-H a:-1": "gives '-1' slots",
        "-H a --hostfile b": "give one",
        "--hostfile /nowhere": "No such file",
        "-n 1 missing.py": "cannot run 'missing.py'",
        "--nnodes 2": "name that many hosts",
        "-H a:0": "no slots",
    }.items():
        assert message in flags_for(words, status=2)
    assert "cannot find MPI's launcher '/nowhere'" in flags_for("-n 1", status=2, MPIRUN="/nowhere")


def test_slots_count_as_they_do_for_mpirun(flags_for, tmp_path):
    hosts = tmp_path / "hosts"
    for text, words, flags in [
        ("a max_slots=3", "", "-hosts a:3 -n 3"),
        ("a slots=2 max-slots=4\nb cpu_max=1", "", "-hosts a:2,b:1 -n 3"),
        ("a slots=auto\nb:auto", "-n 5", "-hosts a:3,b:2 -n 5"),
    ]:
        hosts.write_text(text)
        assert flags_for(f"--hostfile {hosts} {words}") == flags
    for text, words, message in [
        ("a max_slots=3", "--nproc-per-node 4", "max_slots=3"),
        ("a slots=auto", "", "-n or --nproc-per-node"),
        ("a slot=3", "-n 0", "'slot=', which is ignored"),
    ]:
        hosts.write_text(text)
        assert message in flags_for(f"--hostfile {hosts} {words}", status=2)


def test_ranks_per_node_may_outnumber_the_tasks_of_a_slurm_job(run):
    job = {"SLURM_JOB_ID": 1, "SLURM_JOBID": 1, "SLURM_NODELIST": os.uname().nodename}
    job |= {"SLURM_TASKS_PER_NODE": 1, "SLURM_JOB_CPUS_PER_NODE": 8, "SLURM_CPUS_PER_TASK": 8}
    # There is no srun here.
    job |= {"OMPI_MCA_plm": "rsh", "PRTE_MCA_plm": "ssh", "HYDRA_LAUNCHER": "fork"}
    assert run([*RUN, "--nproc-per-node", "2", "echo", "rank"], variables=job).out == "rank\n" * 2


def start_two_shells(script, **options):
    """Returns `distinit run` when both of its ranks are ready."""
    command = [*RUN, "-n", "2", "sh", "-c", f"{script}; echo ready; while :; do sleep 0.1; done"]
    job = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, **options)
    assert job.stdout.readline() + job.stdout.readline() == b"ready\nready\n"
    return job


def status_of(job):
    try:
        job.communicate(timeout=60)
    finally:
        job.kill()
    return job.returncode


@pytest.mark.parametrize("name", ["TERM", pytest.param("USR1", marks=pytest.mark.slow)])
def test_a_job_that_a_signal_has_stopped_does_not_pass_for_finished(name):
    saving, dying = start_two_shells(f"trap 'exit 75' {name}"), start_two_shells("true")
    for job in (saving, dying):
        job.send_signal(signal.Signals[f"SIG{name}"])
    assert status_of(saving) == 75
    assert status_of(dying) not in (0, 75)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["run -n 1 true", "check -- true"])
def test_a_launcher_that_does_not_tell_its_version_is_ended(run, tmp_path, words):
    stuck = executable(tmp_path / "stuck", "sleep 100 & echo $! >pid; wait")
    command = [*RUN[:-1], *words.split()]
    outcome = run(command, cwd=tmp_path, variables={"MPIRUN": stuck}, status=2, timeout=60)
    assert "did not answer --version" in outcome.err
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


@pytest.fixture
def isolated(run):
    """The words that run a command in namespaces which end with it, or after a minute."""
    if "HYDRA" in run([*RUN, "-n", "1", "env"]).out:
        pytest.skip("these are faults of Open MPI's launcher")
    words = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*words, "true"], check=False).returncode != 0:
        pytest.skip("namespaces are not allowed")
    return [*words, "timeout", "--signal=KILL", "60"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [("send", "(init_timeout) in MPI_Init"), ("MPI_Finalize", "MPI_Finalize has not returned")],
)
def test_a_rank_that_stops_inside_mpi_ends_the_job(run, isolated, tmp_path, function, message):
    source = f"#include <signal.h>\nint {function}() {{ return raise(SIGSTOP); }}\n"
    run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "stop.so"], input=source, cwd=tmp_path)
    # The other ranks connect to the launcher after this one.
    rank = executable(
        tmp_path / "rank",
        "if [ $OMPI_COMM_WORLD_RANK = 1 ]; then export LD_PRELOAD=./stop.so; else sleep 1; fi\n"
        'exec "$@"',
    )
    script = "import distinit; distinit.init(seed=1, init_timeout=8, collective_timeout=5)"
    command = [*isolated, *RUN, "-n", "3", rank, sys.executable, "-c", script]
    outcome = run(command, cwd=tmp_path, variables={"TMPDIR": tmp_path}, status=None)
    assert message in outcome.err
    # The launcher may die as it answers the stopped rank, which it has killed by then.
    assert outcome.status in (1, 128 + signal.SIGPIPE)


@pytest.mark.slow
def test_a_job_ends_when_its_temporary_folder_is_full(run, isolated, tmp_path):
    mount = 'mount -t tmpfs -o size=64k tmpfs "$TMPDIR" && exec "$@"'
    script = "import distinit; distinit.init(seed=1, init_timeout=3)"
    command = [*isolated, "sh", "-c", mount, "sh", *RUN, "-n", "2", sys.executable, "-c", script]
    # CTest gives Open MPI another folder, which has room.
    variables = {"TMPDIR": tmp_path, "OMPI_MCA_orte_tmpdir_base": None}
    assert run(command, variables=variables, status=None).status < 124


@pytest.mark.slow
@pytest.mark.usefixtures("isolated")
def test_a_launcher_that_does_not_end_the_job_at_a_signal_is_killed():
    job = start_two_shells("trap '' TERM", stderr=subprocess.PIPE)
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()), signal.SIGSTOP)
    job.send_signal(signal.SIGTERM)
    job.send_signal(signal.SIGQUIT)
    assert status_of(job) == 1


@pytest.mark.slow
def test_a_launcher_that_waits_for_a_slow_reader_is_not_taken_for_stuck():
    command = [*RUN, "-n", "1", "head", "-c", "100000", "/dev/zero"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as job:
        time.sleep(15)
        assert len(job.communicate(timeout=60)[0]) == 100000
    assert job.returncode == 0
