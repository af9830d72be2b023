"""The same as `distinit.horovod.tensorflow.keras`, under Horovod's other name for it."""

from distinit.horovod.tensorflow.keras import *  # noqa: F403
