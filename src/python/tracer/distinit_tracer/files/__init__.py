"""Compares two files of tensors by their values.

A reader turns a file into a graph of values, and `comparison` walks two such graphs. A reader never
drops a part of its file: what it cannot interpret stays in the graph as a plain object or as bytes.

Only the standard library is used, since the Python that compares may have no packages. PyTorch's
own reader would not do either: it refuses most classes, or else it runs their code.
"""
