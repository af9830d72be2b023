"""The Python side of `distinit check --torch`, which the command carries within it.

`record` runs inside the user's script, and `compare` reads what it wrote. Both run on the user's
interpreter, so they need neither distinit's package nor MPI, and `compare` not even PyTorch.
"""
