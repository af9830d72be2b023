"""BatchNorm over the samples of all ranks."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from distinit.horovod._basics import Sum, size
from distinit.horovod._process_sets import bad_value
from distinit.horovod.torch._autograd import differentiable
from distinit.horovod.torch._collectives import grouped_allgather_async, grouped_reducescatter


class SyncBatchNorm(_BatchNorm):
    """Normalizes by the statistics of all ranks' samples, on GPUs or on the CPU.

    In training mode, all ranks must run the layer together.
    """

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise bad_value(f"SyncBatchNorm got {input.dim()} dimensions; pass (N, C, ...)")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if size() == 1 or (not self.training and self.track_running_stats):
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics_of_all(values)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach())

        scale = torch.rsqrt(variance + self.eps)
        shift = torch.zeros_like(mean) if self.bias is None else self.bias
        if self.weight is not None:
            scale = scale * self.weight
        by_channel = (-1,) + (1,) * (input.dim() - 2)
        mean, scale, shift = (part.view(by_channel) for part in (mean, scale, shift))
        return torch.addcmul(shift, values - mean, scale).to(input.dtype)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        self.num_batches_tracked += 1
        weight = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
        for running, new in (self.running_mean, mean), (self.running_var, variance):
            running.lerp_(new.to(running.dtype), weight)


def _statistics_of_all(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each channel's count, mean and variance over all ranks.

    The ranks exchange means and variances, since sums of squares would lose precision.
    """
    all_but_channels = [0, *range(2, values.dim())]
    if values.numel():
        variance, mean = torch.var_mean(values, all_but_channels, correction=0)
    else:
        variance = mean = values.sum(all_but_channels)
    local = torch.stack([torch.full_like(mean, values.numel() // len(mean)), mean, variance])
    # Each rank's statistics serve every rank's loss, so their gradients add up.
    [gathered] = differentiable(
        [local[None]],
        grouped_allgather_async,
        lambda gradients: grouped_reducescatter(gradients, op=Sum),
    )
    counts, means, variances = gathered.unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)
