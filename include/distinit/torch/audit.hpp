#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <distinit/audit.hpp>
#include <distinit/detail/gpu_audit.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/tensors.hpp>
#include <string_view>
#include <vector>

// `Audit` for tensors of any device and layout. Those on a GPU are compared there. They are
// copied to host memory only for a trace, or to describe a difference or the first NaN.

namespace distinit::torch {

namespace detail {

/// Collective if it has tensors on a GPU. Returns true if the audit is complete.
inline bool audit_on_gpus([[maybe_unused]] const Group& group, [[maybe_unused]] std::int64_t step,
                          [[maybe_unused]] std::string_view name,
                          [[maybe_unused]] const NamedTensors& tensors) {
#ifdef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
  const auto on_gpu = std::ranges::find_if(tensors, [](const NamedTensor& item) {
    return item.tensor.defined() && item.tensor.is_cuda();
  });
  if (on_gpu == tensors.end()) return false;
  std::vector<at::Tensor> dense;
  std::vector<TensorView> views;
  before_collective(group, [&] {
    for (const auto& [own_name, tensor] : tensors) {
      if (tensor.defined())
        views.push_back(view_of_dense(
            own_name, dense.emplace_back(dense_on(tensor.device(), own_name, tensor))));
    }
  });
  return distinit::detail::audit_on_gpus(
      group, step, name, views,
      c10::cuda::getCurrentCUDAStream(on_gpu->tensor.get_device()).stream());
#else
  return false;
#endif
}

}  // namespace detail

/// Collective, as `Audit::replicated` is.
inline void audit_replicated(Audit& audit, std::int64_t step, std::string_view name,
                             const NamedTensors& tensors) {
  if (detail::audit_on_gpus(audit.group(), step, name, tensors)) return;
  const auto hosts = detail::before_collective(audit.group(), [&] { return HostTensors(tensors); });
  audit.replicated(step, name, hosts.views());
}

/// One collective. Checks that all ranks hold the same "gradients/NAME", for each parameter that
/// has one, and the same "weights/NAME", for each parameter and buffer.
void audit_module(Audit& audit, std::int64_t step, const Module auto& module) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : parameters_of(module)) {
    if (tensor.defined()) tensors.push_back({"gradients/" + name, tensor.grad()});
  }
  for (const auto& [name, tensor] : state_of(module)) {
    tensors.push_back({"weights/" + name, tensor});
  }
  audit_replicated(audit, step, "", tensors);
}

/// Notes a tensor that `leaf` produced, as `Audit::record` does. Does not communicate.
inline void audit_leaf(Audit& audit, std::int64_t step, std::string_view name, int leaf,
                       const at::Tensor& tensor) {
  audit.record(step, name, leaf, HostTensors(NamedTensors{{"", tensor}}).views());
}

}  // namespace distinit::torch
