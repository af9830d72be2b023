// The baseline of `--sum plain`: gradient accumulation and MPI_Allreduce, whose bits depend on the
// number of ranks.

#include "plain_sum.hpp"

#include <ATen/ops/zeros_like.h>
#include <mpi.h>

#include <distinit/error.hpp>
#include <distinit/torch/init.hpp>

namespace trainer {

void compute_plain_sum(const distinit::Context& dist,
                       const distinit::torch::NamedTensors& parameters, int leaves,
                       std::int64_t step, const std::function<void(int)>& backward) {
  for (const auto& [name, parameter] : parameters) parameter.mutable_grad().reset();
  for (const int leaf : distinit::leaves_of(dist, leaves)) {
    distinit::torch::seed_leaf(dist, step, leaf);
    backward(leaf);
  }

  // MPI's collectives have no deadline. This barrier has one, and names a rank that has failed.
  distinit::barrier(dist, "plain sum");
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) gradient = at::zeros_like(parameter);
    const at::Tensor host = gradient.cpu().contiguous();
    if (MPI_Allreduce(MPI_IN_PLACE, host.data_ptr(), static_cast<int>(host.numel()), MPI_FLOAT,
                      MPI_SUM, dist.comm()) != MPI_SUCCESS) {
      throw distinit::Error(distinit::ErrorKind::system, "MPI_Allreduce failed on " + name);
    }
    gradient = host.to(parameter.device());
  }
}

}  // namespace trainer
