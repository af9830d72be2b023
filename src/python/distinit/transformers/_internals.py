"""The methods of `transformers.Trainer` that the adapter overrides, replaces or calls.

Most are private, so check this list at each new release. `_progress.py` also uses Trainer's sums of
losses, `_renamed_weights.py` the conversion of weights, and `_arguments.py` the device setup.
"""

from collections.abc import Callable
from typing import Any

import transformers

from distinit._patching import require_attributes


def require_trainer_methods() -> None:
    """Raises if one is gone, since overriding it would then have no effect."""
    require_attributes(
        transformers.Trainer,
        # Overridden in _trainer.py.
        "_inner_training_loop",
        "create_accelerator_and_postprocess",
        "get_total_train_batch_size",
        # Used by _loop.py and _checkpoints.py during train().
        "_finalize_training",
        "_get_output_dir",
        "_init_training_state",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_maybe_log_save_evaluate",
        "_save_checkpoint",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_track_num_input_tokens",
        # Replaced by _loading.py.
        "_issue_warnings_after_load",
        "_load_best_model",
        "_load_from_checkpoint",
        # Replaced by _sharding.py, or reads what that has set.
        "_has_mixed_mesh_grads",
        "_save",
    )


def looked_up_late(trainer: transformers.Trainer, name: str) -> Callable[..., Any]:
    """The Trainer's method as it is now, except that a patch of the stock class takes effect later.

    A subclass's method then still runs, and reaches the patch through `super()`.
    """
    own: Callable[..., Any] | None = vars(trainer).get(name)
    return own or (lambda *rest, **options: getattr(type(trainer), name)(trainer, *rest, **options))
