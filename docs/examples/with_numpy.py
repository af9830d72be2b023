"""Fits a linear model with NumPy. The weights have the same bits on any number of ranks."""

import argparse

import numpy as np

import distinit

SAMPLES, FEATURES, MICRO_BATCHES = 1000, 16, 8

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=42)
dist = distinit.init(seed=parser.parse_args().seed, deterministic=True)

# A stream gives every rank the same values, so all make the same data set.
inputs = np.empty((SAMPLES, FEATURES), np.float32)
distinit.RandomStream(dist, "inputs").fill(inputs, distinit.Normal())
targets = inputs.sum(axis=1)

sampler = distinit.Sampler(dist, SAMPLES, batch_size=64, leaves=MICRO_BATCHES)
gradient = distinit.TreeSum(dist, leaves=MICRO_BATCHES, elements=FEATURES)
audit = distinit.Audit(dist)

weights = np.zeros(FEATURES, np.float32)
total = np.empty_like(weights)
for step in range(2 * sampler.steps_per_epoch):
    for micro_batch in gradient.my_leaves():
        rows = sampler.samples(step, micro_batch)
        errors = inputs[rows] @ weights - targets[rows]
        gradient.add(micro_batch, errors @ inputs[rows])
    gradient.finish(total)  # Collective: every rank gets the sum over all micro-batches.

    weights -= 0.1 * total / sampler.batch_size(step)
    audit.replicated(step, "weights", weights)  # Raises if the ranks' weights differ.

if dist.rank == 0:
    print("weights", distinit.fingerprint(weights))
