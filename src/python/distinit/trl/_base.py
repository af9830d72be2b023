"""What the three trainers share: their metrics, their manifest and their reference model."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from trl.trainer import dpo_trainer, grpo_trainer, sft_trainer

from distinit._patching import replaced, require_attributes
from distinit.torch._state import broadcast_parameters
from distinit.torch._training import unsupported
from distinit.transformers import Trainer


class TRLTrainer(Trainer):
    """Comes before one of TRL's trainers among a class's bases.

    That trainer sees a job of one device. So its gathers cover one micro-batch, and its logs are
    those of one device that accumulates all micro-batches.
    """

    merged_attributes: tuple[str, ...] = ("_metrics", "_total_train_tokens")
    # The arguments of TRL that a resumed run must keep.
    _ARGUMENTS_IN_MANIFEST: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with contextlib.ExitStack() as patches:
            for module in (sft_trainer, dpo_trainer, grpo_trainer):
                load = functools.partial(_load_on_one_device, module.create_model_from_path)
                patches.enter_context(replaced(module, create_model_from_path=load))
            super().__init__(*arguments, **options)
        require_attributes(self, *TRLTrainer.merged_attributes)
        self._distinit.additions.settings |= {
            "trl": importlib.metadata.version("trl"),
            **{name: getattr(self.args, name) for name in self._ARGUMENTS_IN_MANIFEST},
        }
        self._share_reference_model()

    def _share_reference_model(self) -> None:
        """Collective. Gives all ranks the same one, and shards it if the policy is sharded."""
        adapter, reference = self._distinit, getattr(self, "ref_model", None)
        if not isinstance(reference, torch.nn.Module):
            return
        if self.args.sync_ref_model:
            if adapter.sharding.is_wanted:
                raise unsupported(
                    "sync_ref_model with FSDP2",
                    "checkpoints cannot hold a second sharded model; turn one of the two off",
                )
            adapter.additions.saved["ref_model"] = reference
        if adapter.sharding.sharder.applies_to(reference):
            adapter.sharding.sharder.shard(reference.requires_grad_(False))
        else:
            broadcast_parameters(adapter.dist, reference.to(self.args.device))


class TokenCountingTrainer(TRLTrainer):
    """For a trainer that logs its running count of tokens as `num_tokens`."""

    def log(self, *arguments: Any, **options: Any) -> None:
        # A micro-batch has put a count there that lacks the step's other micro-batches.
        for metrics in self._metrics.values():
            if "num_tokens" in metrics:
                metrics["num_tokens"] = [self._total_train_tokens]
        super().log(*arguments, **options)


def _load_on_one_device(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """In a job of one, TRL would spread a model over all GPUs that this rank can see."""
    return load(*arguments, **{"device_map": None} | options)
