"""Horovod's API for PyTorch: `import distinit.horovod.torch as hvd`."""

from distinit.horovod._basics import *  # noqa: F403
from distinit.horovod.torch._batch_norm import SyncBatchNorm as SyncBatchNorm
from distinit.horovod.torch._collectives import *  # noqa: F403
from distinit.horovod.torch._compression import Compression as Compression
from distinit.horovod.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from distinit.horovod.torch._state import *  # noqa: F403
