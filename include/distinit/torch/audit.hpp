#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <distinit/audit.hpp>
#include <distinit/torch/tensors.hpp>
#include <string_view>

// `Audit` for tensors of any device and layout. Those on a GPU are hashed in host memory.

namespace distinit::torch {

/// Collective, as `Audit::replicated` is.
inline void audit_replicated(Audit& audit, std::int64_t step, std::string_view name,
                             const NamedTensors& tensors) {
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
