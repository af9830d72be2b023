"""Direct preference optimization."""

from typing import Any

import datasets
import torch
import trl

from distinit._random import RandomStream
from distinit.torch._state import broadcast_parameters
from distinit.trl._base import TokenCountingTrainer
from distinit.trl._inference import map_over_ranks


class DPOTrainer(TokenCountingTrainer, trl.DPOTrainer):
    """`trl.DPOTrainer`, with the same bits and the same logs on any number of ranks.

    It also takes `micro_batches` and `max_ranks`, as `distinit.transformers.Trainer` does.
    """

    _ARGUMENTS_IN_MANIFEST = (
        "beta",
        "label_smoothing",
        "loss_type",
        "loss_weights",
        "max_length",
        "pad_to_multiple_of",
        "precompute_ref_batch_size",
        "precompute_ref_log_probs",
        "sync_ref_model",
    )

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Collective. TRL's own method forms its batches by the number of ranks.

        Its cache is not used either, since that may hold the values of another batch size.
        """
        if not isinstance(dataset, datasets.Dataset):
            # TRL explains why a stream cannot be used.
            return super()._precompute_ref_logps(dataset, name, batch_size)
        adapter, model = self._distinit, self.ref_model or self.model
        # The constructor calls this before the ranks have shared the models.
        self._share_reference_model()
        adapter.sharding.apply()
        broadcast_parameters(adapter.dist, self.model)
        starts = range(0, len(dataset), batch_size)

        def compute(index: int) -> tuple[torch.Tensor, ...]:
            rows = range(len(dataset))[starts[index] : starts[index] + batch_size]
            batch = self._prepare_inputs(self.data_collator([dataset[row] for row in rows]))
            return tuple(self.compute_ref_log_probs(model, batch))

        origin = RandomStream(self.args.seed, "reference log probabilities")
        streams = [origin.for_leaf(0, index) for index in range(len(starts))]
        results = map_over_ranks(adapter.dist, compute, streams, [model], "the reference model")
        columns = {
            column: torch.cat([result[side] for result in results]).float().cpu().numpy()
            for side, column in enumerate(("ref_chosen_logps", "ref_rejected_logps"))
        }
        return datasets.concatenate_datasets([dataset, datasets.Dataset.from_dict(columns)], axis=1)
