"""Trains a model that FSDP2 has sharded, with the same bits on any number of ranks.

FSDP2 still decides when a unit's parameters are gathered and freed. distinit takes over the two
kinds of traffic. `units.py` has all that we use of FSDP2, `exchange.py` schedules the traffic, and
`gradients.py` sums the gradients in the buffers of `buckets.py`. `optimizers.py` and
`reductions.py` keep the shards' boundaries out of the update. `storage.py` and `whole_state.py`
serve checkpoints.
"""
