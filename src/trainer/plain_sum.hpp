#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <distinit/torch/tensors.hpp>
#include <functional>

namespace trainer {

/// The baseline, `--sum plain`: `GradientSum::compute` as other trainers do it. It has the same
/// leaves and dropout masks, but autograd adds up this rank's leaves and `MPI_Allreduce` the ranks,
/// both in place. The order of additions, and so the bits, depend on the layout.
void compute_plain_sum(const distinit::Context& dist,
                       const distinit::torch::NamedTensors& parameters, int leaves,
                       std::int64_t step, const std::function<void(int)>& backward);

}  // namespace trainer
