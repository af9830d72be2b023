"""Compares what two runs recorded, and the tensor files that they wrote."""
