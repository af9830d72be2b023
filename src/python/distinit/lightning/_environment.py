"""The job as Lightning's `ClusterEnvironment`."""

import os

from lightning.pytorch.plugins.environments import ClusterEnvironment

from distinit._core import Context


class Environment(ClusterEnvironment):
    """Tells Lightning this process's ranks. MPI has started the job, so nothing is launched."""

    def __init__(self, dist: Context) -> None:
        self._rank, self._size = dist.rank, dist.size
        self._local_rank, self._node_rank = dist.local_rank, dist.node_rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))

    @staticmethod
    def detect() -> bool:
        return False

    def global_rank(self) -> int:
        return self._rank

    def world_size(self) -> int:
        return self._size

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def set_global_rank(self, rank: int) -> None:
        """Ignores Lightning's value, which assumes that all hosts have equally many ranks."""

    def set_world_size(self, size: int) -> None:
        """Ignores Lightning's value, which comes from `devices` and `num_nodes`."""
