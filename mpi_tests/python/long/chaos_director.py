"""Starts chaos_training.py on the hosts of scripts/on-hosts, and disturbs it at random moments.

    chaos_director.py --host LIST run|torchrun SEED FOLDER [sharded]

It runs in place of the launcher, inside the namespaces, where it sees only this job's processes.
"""

import contextlib
import functools
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

TRAINING = Path(__file__).with_name("chaos_training.py")
STORE_PORT = 29400
PATIENCE_SECONDS = 400


class Director:
    def __init__(self, hosts, launcher, seed, folder, *options):
        self.slots = dict(host.split(":") for host in hosts.split(","))
        self.is_torchrun = launcher == "torchrun"
        self.draws = random.Random(seed)
        self.folder = Path(folder)
        self.program = [sys.executable, str(TRAINING), folder, *options]
        self.log = (self.folder / "log").open("a")
        self.launchers = {}
        self.absent_host = None
        if self.is_torchrun:
            import torch.distributed

            self.store = torch.distributed.TCPStore(
                "head", STORE_PORT, is_master=True, wait_for_workers=False
            )
            for host in self.slots:
                self.start_agent(host)
        else:
            command = [Path(os.environ["BUILD"], "bin/distinit"), "run", "--max-restarts", "20"]
            self.start("head", [*command, "--host", hosts, *self.program])

    def start(self, host, command):
        self.launchers[host] = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log
        )

    def start_agent(self, host):
        settings = "is_host=0,last_call_timeout=3,keep_alive_interval=2,keep_alive_max_attempt=5"
        agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2:3"]
        agent += ["--nproc-per-node", self.slots[host], "--max-restarts", "20", "--no-python"]
        agent += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"head:{STORE_PORT}"]
        agent += ["--rdzv-id", "chaos", "--rdzv-conf", settings, "--shutdown-timeout", "10"]
        # Like ssh, the rig drops these variables.
        own = [f"{name}={value}" for name, value in os.environ.items() if "DISTINIT_" in name]
        # Without this, torchrun's agents do not tell a host that joins where their store is.
        own.append("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
        command = shlex.join(["exec", "env", *own, *agent, *self.program])
        self.start(host, [os.environ["ON_HOSTS_EXEC"], host, command])

    def direct(self):
        """Each fault waits for a later step, and for the restart after the one before it."""
        faults = [self.kill_rank, self.kill_in_save, self.terminate_rank, self.lose_host]
        faults.append(self.compute_wrongly)
        self.draws.shuffle(faults)
        if self.is_torchrun:
            faults.insert(self.draws.randint(faults.index(self.lose_host) + 1, 5), self.join_host)
        job, reached = None, 0
        for fault, step in zip(faults, sorted(self.draws.sample(range(2, 26), 6)), strict=False):
            # Two equal faults in one step would rightly end the restarts.
            self.wait_until(functools.partial(self.has_passed, job, max(step, reached + 3)))
            job = self.progress()[0]
            time.sleep(self.draws.random() * 0.1)
            print(f"{fault.__name__} after step {self.progress()[2]}", flush=True)
            fault()
            reached = self.progress()[2]
        self.wait_until(lambda: all(one.poll() is not None for one in self.launchers.values()))
        return max(one.returncode for one in self.launchers.values())

    def progress(self):
        """Rank 0's process, the number of ranks, and the steps that are done."""
        with contextlib.suppress(FileNotFoundError, IndexError):
            return [int(word) for word in (self.folder / "progress").read_text().split()[-3:]]
        return []

    def has_passed(self, old_job, step):
        progress = self.progress()
        return len(progress) == 3 and progress[0] != old_job and progress[2] >= step

    def wait_until(self, condition, pause=0.01):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            has_ended = all(one.poll() is not None for one in self.launchers.values())
            if (has_ended or time.monotonic() > deadline) and not condition():
                sys.exit(f"the job has ended or is stuck\n{(self.folder / 'log').read_text()}")
            time.sleep(pause)

    def ranks(self):
        """The process and the host of each rank."""
        files = (self.folder / f"rank-{rank}" for rank in range(self.progress()[1]))
        return [(int(pid), host) for pid, host in (file.read_text().split() for file in files)]

    def kill_rank(self):
        os.kill(self.draws.choice(self.ranks())[0], signal.SIGKILL)

    def kill_in_save(self):
        writer = self.ranks()[0][0]
        self.wait_until(lambda: any(self.folder.glob("out/_distinit-partial-*/check*")), 0.001)
        os.kill(writer, signal.SIGKILL)

    def terminate_rank(self):
        os.kill(self.draws.choice(self.ranks())[0], signal.SIGTERM)

    def lose_host(self):
        host = self.absent_host = self.draws.choice(self.ranks())[1]
        subprocess.run(["ip", "link", "set", host.replace("node", "v"), "down"], check=True)
        if self.is_torchrun:
            self.launchers.pop(host).kill()
            for process, _ in filter(lambda rank: rank[1] == host, self.ranks()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)

    def join_host(self):
        """The training slows down meanwhile, since it would end before the agent has started."""
        (self.folder / "hold").touch()
        subprocess.run(["ip", "link", "set", self.absent_host.replace("node", "v"), "up"])
        self.start_agent(self.absent_host)
        job = self.progress()[0]
        self.wait_until(lambda: self.progress()[0] != job)
        (self.folder / "hold").unlink()
        print(f"the job has {self.progress()[1]} ranks again", flush=True)

    def compute_wrongly(self):
        """The fault lasts until it is caught. A kill may come first."""
        marker = self.folder / f"faulty-{self.draws.choice(self.ranks())[1]}"
        marker.touch()
        if self.draws.random() < 0.5:
            time.sleep(self.draws.random() * 0.3)
            with contextlib.suppress(ProcessLookupError):
                self.kill_rank()
        self.wait_until(lambda: "computes wrongly" in (self.folder / "log").read_text())
        marker.unlink()


if __name__ == "__main__" and sys.argv[1] != "--version":
    del os.environ["MPIRUN"]
    sys.exit(Director(*sys.argv[2:]).direct())
