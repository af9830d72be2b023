"""Scripts that were written for torchrun, and hosts as Debian sets them up."""

import sys

LIGHTNING = """\
import os, torch
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
total = fabric.all_reduce(torch.ones(1), reduce_op="sum").item()
os.write(1, f"rank {fabric.global_rank} has {total}\\n".encode())
"""

GLOO = """\
import os, torch, distinit.torch
distinit.torch.init_process_group(distinit.init(seed=1, init_timeout=120, collective_timeout=120))
total = torch.ones(1)
torch.distributed.all_reduce(total)
os.write(1, f"has {total.item()}\\n".encode())
torch.distributed.destroy_process_group()
"""

# Only the host itself knows its name, and takes it for 127.0.1.1.
LOOPBACK_NAME = """\
echo "127.0.1.1 $(hostname)" >"$TMPDIR/hosts.$$"
mount -n --bind "$TMPDIR/hosts.$$" /etc/hosts
exec "$@"
"""


def test_lightning_runs_under_exec_torch_beside_mpi4py_and_slurm(build, run):
    slurm = {"SLURM_NTASKS": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
    launch = [build / "mpi_tests/bin/launch", "2", "env", *(f"{k}={v}" for k, v in slurm.items())]
    start = [build / "bin/distinit", "exec", "--torch", "--seed=1", "--"]
    out = run(["timeout", "300", *launch, *start, sys.executable, "-c", LIGHTNING]).out
    assert "rank 0 has 2.0" in out
    assert "rank 1 has 2.0" in out


def test_init_process_group_connects_hosts_whose_names_resolve_to_loopback(build, run, tmp_path):
    (tmp_path / "job.py").write_text(GLOO)
    (tmp_path / "rename.sh").write_text(LOOPBACK_NAME)
    launch = [build / "mpi_tests/bin/launch", "1+1", "unshare", "--mount", "sh", "-e"]
    # Simulated hosts have a network of their own.
    unset = dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"])
    command = [*launch, "rename.sh", sys.executable, "job.py"]
    assert run(command, cwd=tmp_path, variables=unset).out.count("has 2.0") == 2
