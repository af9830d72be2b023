"""The Python side of `distinit check` and `distinit diff`. The command embeds this source.

`record` runs inside the user's script and writes its trace. `origin` finds the source line at which
two runs diverge, `files` compares files of tensors, and `checkpoints` compares checkpoints. All run
on the user's interpreter, so they import neither distinit's package nor MPI. Only `record` imports
PyTorch.
"""
