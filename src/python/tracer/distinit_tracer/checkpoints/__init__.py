"""Compares two checkpoints for `distinit diff`: their manifests, and their tensors by name.

`reading` turns a file or a folder into named entries, with the readers of `distinit_tracer.files`.
It leaves out the `bookkeeping`, which differs between equal runs. `comparison` matches the entries
by their names, and `report` words the result. No tensor is read until it is compared.
"""
