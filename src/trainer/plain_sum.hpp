#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <distinit/torch/tensors.hpp>
#include <functional>

namespace trainer {

/// The baseline of `--sum plain`, which replaces `GradientSum::compute` by what other trainers do.
/// It has the same leaves (micro-batches) and dropout masks. But autograd accumulates this rank's
/// leaves, and `MPI_Allreduce` adds the ranks. The order of additions, and so the bits, depend on
/// the layout.
void compute_plain_sum(const distinit::Context& dist,
                       const distinit::torch::NamedTensors& parameters, int leaves,
                       std::int64_t step, const std::function<void(int)>& backward);

}  // namespace trainer
