"""For each finding, the `kind` that the report gives it, and the cause with its remedy."""

CAUSES = {
    "unseeded_generator": (
        "unseeded",
        "A random generator is made or seeded without a seed. Give it one.",
    ),
    "unseeded_torch": (
        "unseeded",
        "PyTorch's generator is in another state in each run. Call torch.manual_seed(SEED) at the"
        " start, on every rank.",
    ),
    "unseeded_numpy": (
        "unseeded",
        "NumPy's global generator has no fixed seed. Call numpy.random.seed(SEED); a loader's"
        " workers take theirs from torch.manual_seed.",
    ),
    "unseeded_random": (
        "unseeded",
        "The generator of the module random has no fixed seed. Call random.seed(SEED); a loader's"
        " workers take theirs from torch.manual_seed.",
    ),
    "entropy": (
        "unseeded",
        "A value comes from the system's entropy or from the process's number. Draw it from a"
        " seeded generator.",
    ),
    "hash_order": (
        "hash_order",
        "The order of a set, and the result of hash() or id(), change from process to process. Use"
        " sorted(), or a hash from hashlib.",
    ),
    "folder_order": (
        "folder_order",
        "A folder lists its files in no fixed order. Use sorted().",
    ),
    "clock": ("clock", "A value comes from the clock. Use a constant, or the step's number."),
    "uninitialized": (
        "uninitialized",
        "Memory is read before all of it has been written. Use zeros() in place of empty().",
    ),
    "race": (
        "race",
        "A race: threads write or deliver in the order in which they finish. Give each a result of"
        " its own, and combine these in a fixed order.",
    ),
    "kernel": (
        "kernel",
        "The operator gives different outputs for equal inputs, as kernels with atomic additions"
        " do. Call torch.use_deterministic_algorithms(True).",
    ),
    "collective": (
        "collective",
        "All ranks sent the same values in both runs, but received others. Fix the algorithm and"
        " the hosts, or sum with distinit.torch.GradientSum.",
    ),
    "sample_order": (
        "unseeded",
        "The loader's samples come in another order in each run. Call torch.manual_seed(SEED), or"
        " seed the sampler's own generator.",
    ),
    "outside_value": (
        "outside_value",
        "A value that no PyTorch operator made differs here, or the script takes another path. Look"
        " for a library that draws without a seed, as scikit-learn and SciPy do from NumPy's global"
        " generator, or for a file that changes between runs.",
    ),
}
