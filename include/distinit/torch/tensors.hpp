#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstddef>
#include <distinit/collectives.hpp>
#include <distinit/error.hpp>
#include <distinit/fingerprint.hpp>
#include <distinit/tensor_view.hpp>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

// Passes LibTorch's tensors to distinit: as views in host memory, to fingerprints and to
// broadcasts.

namespace distinit::torch {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

using NamedTensors = std::vector<NamedTensor>;

/// A `torch::nn::Module`. For a holder such as `torch::nn::Linear`, pass `*holder`.
template <class T>
concept Module = requires(const T& module) {
  module.named_parameters();
  module.named_buffers();
};

/// The module's own tensors, not copies.
[[nodiscard]] NamedTensors parameters_of(const Module auto& module) {
  NamedTensors tensors;
  for (const auto& item : module.named_parameters()) tensors.push_back({item.key(), item.value()});
  return tensors;
}

/// The module's parameters, followed by its buffers.
[[nodiscard]] NamedTensors state_of(const Module auto& module) {
  NamedTensors tensors = parameters_of(module);
  for (const auto& item : module.named_buffers()) tensors.push_back({item.key(), item.value()});
  return tensors;
}

namespace detail {

/// False for a tensor on the meta device, a wrapper, and one whose memory was freed.
inline bool has_values(const at::Tensor& tensor) {
  if (tensor.is_meta() || tensor.is_nested()) return false;
  if (tensor.layout() != at::kStrided || tensor.numel() == 0) return true;
  if (!tensor.has_storage() || tensor.storage().data_ptr().get() == nullptr) return false;
  return tensor.storage().nbytes() >=
         at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                          tensor.storage_offset());
}

/// Returns the tensor if it is dense, in row-major order and on `device`, or else such a copy.
inline at::Tensor dense_on(at::Device device, const std::string& name, const at::Tensor& tensor) {
  if (!has_values(tensor)) {
    throw Error(ErrorKind::input,
                c10::str("the tensor '", name,
                         "' has no memory of its own, as when it is on the "
                         "meta device, nested or freed; pass a plain tensor with its values"));
  }
  const at::Tensor values = tensor.detach().to(device);
  const at::Tensor dense = values.layout() == at::kStrided ? values : values.to_dense();
  return dense.resolve_conj().resolve_neg().contiguous();
}

/// Runs `work`, which prepares a collective, and returns its result. If it throws, the ranks that
/// wait in that collective throw too. Otherwise they would pair their call with this rank's next
/// one.
auto before_collective(const Group& group, const auto& work) {
  try {
    return work();
  } catch (const std::exception&) {
    if (group.size() > 1) on_every_rank(group, [] { throw; }, "");
    throw;
  }
}

template <class T>
std::span<T> elements_of(const at::Tensor& host) {
  return {static_cast<T*>(host.data_ptr()), host.nbytes() / sizeof(T)};
}

inline std::optional<DType> dtype_for(at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DType::boolean;
    case at::kByte:
      return DType::uint8;
    case at::kChar:
      return DType::int8;
    case at::kShort:
      return DType::int16;
    case at::kInt:
      return DType::int32;
    case at::kLong:
      return DType::int64;
    case at::kHalf:
      return DType::float16;
    case at::kBFloat16:
      return DType::bfloat16;
    case at::kFloat:
      return DType::float32;
    case at::kDouble:
      return DType::float64;
    default:
      return std::nullopt;
  }
}

/// Views a dense tensor on any device. A type that `DType` lacks is seen as bytes.
inline TensorView view_of_dense(const std::string& name, const at::Tensor& dense) {
  const std::optional<DType> dtype = dtype_for(dense.scalar_type());
  TensorView view{.name = name,
                  .dtype = dtype.value_or(DType::uint8),
                  .shape = dense.sizes().vec(),
                  .data = elements_of<std::byte>(dense)};
  if (!dtype) view.shape.push_back(dense.element_size());
  return view;
}

}  // namespace detail

/// Tensors of any device and layout as distinit's views, which last as long as this object.
/// Contiguous CPU tensors are not copied. Undefined ones are left out, and a type that `DType`
/// lacks is seen as bytes, along one more dimension.
class HostTensors {
 public:
  explicit HostTensors(const NamedTensors& tensors) {
    // The copies from GPUs run asynchronously, through pinned memory, and are awaited together.
    std::unordered_set<at::Device> gpus;
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.defined()) continue;
      const at::Tensor dense = detail::dense_on(tensor.device(), name, tensor);
      if (dense.is_cuda()) gpus.insert(dense.device());
      const at::Tensor& host = hosts_.emplace_back(
          dense.to(dense.options().device(at::kCPU), /*non_blocking=*/dense.is_cuda()));
      views_.push_back(detail::view_of_dense(name, host));
    }
    for (const at::Device gpu : gpus)
      c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu).synchronize();
  }

  [[nodiscard]] std::span<const TensorView> views() const noexcept { return views_; }

 private:
  std::vector<at::Tensor> hosts_;
  std::vector<TensorView> views_;
};

/// The fingerprint of the tensors' bytes laid end to end, on any device. Does not communicate.
[[nodiscard]] inline Fingerprint fingerprint(const NamedTensors& tensors) {
  return distinit::fingerprint(HostTensors(tensors).views());
}

/// Collective. Copies `root`'s values into every other rank's dense tensors. All ranks throw if
/// names, types or shapes differ.
inline void broadcast(const Group& group, const NamedTensors& tensors, int root = 0) {
  for (const NamedTensor& item : tensors) {
    const at::Tensor& tensor = item.tensor;
    if (!tensor.defined()) continue;
    const at::Tensor host = detail::before_collective(
        group, [&] { return detail::dense_on(at::kCPU, item.name, tensor); });
    const std::string label = c10::str(item.name, " ", tensor.scalar_type(), tensor.sizes());
    distinit::broadcast(group, detail::elements_of<std::byte>(host), root, label);
    if (group.rank() == root) continue;
    if (!host.is_alias_of(tensor)) {
      tensor.detach().copy_(host);
    } else if (!tensor.is_inference()) {
      // So that autograd refuses to use the values that it had saved.
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
}

/// Collective. The same for a module's parameters and buffers.
void broadcast_parameters(const Group& group, const Module auto& module, int root = 0) {
  broadcast(group, state_of(module), root);
}

}  // namespace distinit::torch
