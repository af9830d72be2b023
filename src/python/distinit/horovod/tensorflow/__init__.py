"""Horovod's API for TensorFlow 2: `import distinit.horovod.tensorflow as hvd`."""

from distinit.horovod._basics import *  # noqa: F403
from distinit.horovod.tensorflow._collectives import *  # noqa: F403
from distinit.horovod.tensorflow._compression import Compression as Compression
from distinit.horovod.tensorflow._training import *  # noqa: F403
