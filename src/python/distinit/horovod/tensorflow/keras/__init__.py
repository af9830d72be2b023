"""Horovod's API for Keras 3 on TensorFlow: `import distinit.horovod.tensorflow.keras as hvd`."""

from distinit.horovod._basics import *  # noqa: F403
from distinit.horovod.tensorflow._compression import Compression as Compression
from distinit.horovod.tensorflow.keras import callbacks as callbacks
from distinit.horovod.tensorflow.keras._functions import *  # noqa: F403
