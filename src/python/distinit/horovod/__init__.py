"""Horovod's API on distinit's collectives. Change the import, and keep the script:

import distinit.horovod.torch as hvd
import distinit.horovod.tensorflow as hvd
import distinit.horovod.tensorflow.keras as hvd
"""
