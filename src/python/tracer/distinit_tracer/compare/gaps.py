"""Measures how far two runs are apart, and tells rounding from the usual mistakes."""

import itertools
import math
from collections import Counter
from typing import Any

from distinit_tracer.compare.steps import Line, Rank

Sketches = dict[str, list[float]]
Cause = tuple[str, str]

# Without a tolerance, the gap up to which the report speaks of rounding.
_USUAL_ROUNDING = 1e-4
# A gap that opens by this factor in one step is no rounding.
_SUDDEN = 100
_FAR_APART = 2.0


def judge(ours: list[Rank], theirs: list[Rank], tolerance: float | None) -> dict[str, Any]:
    limit = _USUAL_ROUNDING if tolerance is None else tolerance
    gaps: list[dict[str, float]] = []
    breach = None
    steps = [zip(*(rank.steps() for rank in ranks), strict=False) for ranks in (ours, theirs)]
    for step, (expected, found) in enumerate(itertools.zip_longest(*steps, fillvalue=[{}])):
        if "weights" not in expected[0] and "weights" not in found[0]:
            break
        if "weights" not in expected[0] or "weights" not in found[0]:
            breach = breach or (step, "(the end of one run)", _other_length(step))
            break
        # On one number of ranks, each rank may hold tensors of its own.
        pairs = zip(expected, found, strict=False) if len(ours) == len(theirs) else []
        one, other = max(pairs, key=_needed_tolerance, default=(expected[0], found[0]))
        here = {kind: _gap(one, other, kind) for kind in ("gradients", "weights")}
        unsummed = _unsummed(found) or _unsummed(expected) if len(ours) != len(theirs) else None
        # Adam turns the rounding in a gradient that should be zero into whole steps. So weights get
        # more room, and a wrong update shows in the learning rate or in the next gradients.
        is_far = here["gradients"] > limit or here["weights"] > _SUDDEN * limit
        exact = unsummed or _other_start(one, other, limit)
        if breach is None and (is_far or exact):
            earlier = max((gap["gradients"] for gap in gaps), default=0.0)
            kind = "gradients" if here["gradients"] > limit or unsummed else "weights"
            cause = exact or _diagnose(expected, found, here, earlier, limit)
            breach = step, f"{kind}/{_furthest(one, other, kind)}", cause
        gaps.append({"step": step, **here})

    answer: dict[str, Any] = {
        "gaps": gaps,
        "is_tolerated": breach is None and tolerance is not None,
    }
    if breach is not None:
        step, tensor, cause = breach
        if tolerance is not None:
            answer["breach"] = {"step": step, "tensor": tensor}
        # Between equal layouts the full trace finds the cause.
        return answer | ({"cause": cause} if len(ours) != len(theirs) else {})
    if tolerance is None and len(ours) != len(theirs):
        answer["cause"] = (
            "sum_order",
            "Rounding: the order of the additions follows the number of ranks. Accept it with"
            " --tolerance, or fix the order with distinit.torch.GradientSum.",
        )
    return answer


def _gap(expected: Line, found: Line, kind: str) -> float:
    """Over the whole model, since a gradient that should be zero holds nothing but rounding."""
    left, right = expected["sketches"].get(kind, {}), found["sketches"].get(kind, {})
    distance = math.hypot(*_distances(left, right).values())
    size = max(_size(left), _size(right))
    return min(distance / size, _FAR_APART) if size else min(distance, _FAR_APART)


def _needed_tolerance(pair: tuple[Line, Line]) -> float:
    """The least tolerance that passes one rank's step."""
    return max(_gap(*pair, "gradients"), _gap(*pair, "weights") / _SUDDEN)


def _size(sketches: Sketches) -> float:
    finite = (sketch for sketch in sketches.values() if math.isfinite(sum(sketch)))
    return math.hypot(*(max(sketch[0], math.hypot(*sketch[1:])) for sketch in finite))


def _distances(left: Sketches, right: Sketches, factor: float = 1.0) -> dict[str, float]:
    distances = {}
    for name in left | right:
        # DDP gives an unused parameter zeros, where a single process gives it no gradient.
        pairs = itertools.zip_longest(left.get(name, ()), right.get(name, ()), fillvalue=0.0)
        distance = math.hypot(*(factor * one - other for one, other in pairs))
        # A NaN is near nothing, not even another.
        distances[name] = distance if math.isfinite(distance) else math.inf
    return distances


def _furthest(expected: Line, found: Line, kind: str) -> str:
    distances = _distances(expected["sketches"][kind], found["sketches"][kind])
    return max(distances, key=lambda name: distances[name], default="")


def _unsummed(ranks: Any) -> Cause | None:
    """Parameters that began alike on all ranks, and got different gradients."""
    gradients = [line.get("gradients", {}) for line in ranks]
    names = [name for name in gradients[0] if len({own.get(name) for own in gradients}) > 1]
    if not names:
        return None
    which = "any parameter" if len(names) == len(gradients[0]) else ", ".join(map(repr, names[:4]))
    return (
        "unsummed_gradient",
        f"A gradient is left unsummed: the ranks do not agree on that of {which}. Call the model"
        " through its DDP wrapper, keep every parameter inside it, and run the last backward"
        " pass of a step outside no_sync().",
    )


def _other_start(expected: Line, found: Line, limit: float) -> Cause | None:
    if _gap(expected, found, "initial weights") > limit:
        return (
            "initial_weights",
            "The initial weights differ. Seed them with one number, whatever the ranks.",
        )
    for one, other in zip(expected["rates"], found["rates"], strict=False):
        if not math.isclose(one, other, rel_tol=limit):
            return (
                "update",
                f"The learning rate is {other:.4g}, not {one:.4g}. With one global batch, neither"
                " it nor its schedule should follow the number of ranks.",
            )
    return None


def _diagnose(
    expected: Any, found: Any, here: dict[str, float], earlier: float, limit: float
) -> Cause:
    if any(
        not math.isfinite(sum(sketch))
        for line in (expected[0], found[0])
        for sketch in line["sketches"]["weights"].values()
    ):
        return "not_finite", "The weights hold NaNs or infinities, so they cannot be compared."
    if here["gradients"] <= limit:
        return "update", "The gradients agree, but the optimizer makes other weights of them."
    samples = _other_samples(expected, found)
    if cause := _wrong_scale(expected[0], found[0], here["gradients"], limit):
        return cause
    if here["gradients"] < _SUDDEN * earlier and not (samples and samples[0] == "repeated_sample"):
        return (
            "grown_rounding",
            "Perhaps rounding that training has amplified: the gap was already"
            f" {earlier:.1e} before. Check fewer steps with --steps, or raise --tolerance.",
        )
    if samples:
        return samples
    return (
        "rank_dependent",
        "The same samples give other gradients. Look for dropout or other draws, BatchNorm, a mean"
        " over batches of unequal size, or a type that rounds more coarsely than the tolerance.",
    )


def _wrong_scale(expected: Line, found: Line, gap: float, limit: float) -> Cause | None:
    left, right = expected["sketches"]["gradients"], found["sketches"]["gradients"]
    if gap <= limit or not _size(left):
        return None
    factor = _size(right) / _size(left)
    rest = math.hypot(*_distances(left, right, factor).values())
    if rest > max(limit, gap / _SUDDEN) * _size(right):
        return None
    return (
        "loss_scale",
        f"A wrong loss scale: the gradients point the same way, but are {factor:.4g} times as"
        " large. DDP averages over the ranks, so take the mean over a rank's batch and do not"
        " divide by their number again; after an all_reduce of your own, do divide.",
    )


def _other_samples(expected: Any, found: Any) -> Cause | None:
    left, right = (
        Counter(sample for line in ranks for sample in line.get("samples", ()))
        for ranks in (expected, found)
    )
    if left == right:
        return None
    twice = [sample for sample, count in right.items() if count > max(left[sample], 1)]
    if twice:
        return (
            "repeated_sample",
            f"A sample is seen twice: {len(twice)} of this step's come more often than in the"
            " first run. Give each rank a share of its own; DistributedSampler also repeats"
            " samples, to pad an epoch that the ranks do not divide.",
        )
    return (
        "other_samples",
        f"The step trains on other samples: {right.total()} on all ranks together, beside"
        f" {left.total()} in the first run. Divide one global batch among the ranks, and shuffle"
        " and augment it alike on any layout.",
    )


def _other_length(step: int) -> Cause:
    return (
        "other_samples",
        f"Only one of the runs has a step {step}. Divide one global batch among the ranks.",
    )
