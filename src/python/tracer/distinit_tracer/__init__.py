"""The Python side of `distinit check`. The command embeds this source.

`record` runs inside the user's script and writes its trace. `origin` finds the source line at which
two runs diverge, and `files` compares files of tensors. All three run on the user's interpreter, so
they import neither distinit's package nor MPI. Only `record` imports PyTorch.
"""
