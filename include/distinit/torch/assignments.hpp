#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <distinit/error.hpp>
#include <distinit/torch/model_snapshot.hpp>
#include <iomanip>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

// Not part of the public API.

namespace distinit::torch::detail {

/// Undoes and redoes a micro-batch's assignments to a LibTorch model's tensors. An assignment gives
/// a tensor new memory, as `set_data` and `resize_` do, or changes its `requires_grad`. The step
/// driver undoes them after each micro-batch, and has every rank redo those of micro-batch 0.
///
/// The assignments travel between ranks as a text with one line for each tensor. A line has the
/// name, whether the tensor requires a gradient, whether it has new memory, and its type, shape and
/// strides.
class Assignments {
 public:
  [[nodiscard]] distinit::detail::UndoneAssignments undo(const ModelSnapshot& snapshot,
                                                         bool keeps_values) {
    if (keeps_values) kept_.clear();
    std::vector<std::size_t> assigned;
    std::ostringstream description;
    description.imbue(std::locale::classic());
    for (std::size_t index = 0; index < snapshot.tensors.size(); ++index) {
      const at::Tensor& tensor = snapshot.tensors[index];
      const at::Tensor& memory = snapshot.memories[index];
      const distinit::detail::TensorInfo& info = snapshot.table.tensors[index];
      const bool has_new_memory = memory.defined() && !is_same_memory(tensor, memory);
      const bool is_trainable = info.is_parameter && tensor.requires_grad();
      if (!has_new_memory && is_trainable == info.is_trainable) continue;
      // A resized or converted parameter no longer fits the sum. Leave it, so that the driver
      // refuses it.
      if (has_new_memory && info.is_trainable && !has_same_form(tensor, memory)) continue;

      description << std::quoted(info.name) << ' ' << is_trainable << ' ' << has_new_memory << ' '
                  << static_cast<int>(tensor.scalar_type()) << ' ' << tensor.dim();
      for (const std::int64_t extent : tensor.sizes()) description << ' ' << extent;
      const at::Tensor dense = at::empty_like(tensor, at::TensorOptions(at::kMeta));
      for (const std::int64_t stride : dense.strides()) description << ' ' << stride;
      description << '\n';
      if (has_new_memory && keeps_values) kept_[info.name] = tensor.variable_data().clone();
      if (has_new_memory) {
        tensor.set_data(memory);
        assigned.push_back(index);
      }
      if (info.is_parameter) tensor.requires_grad_(info.is_trainable);
    }
    return {description.str(), assigned};
  }

  /// Returns the names of the tensors that got new memory. The driver then sends their values.
  [[nodiscard]] std::vector<std::string> redo(const ModelSnapshot& snapshot,
                                              std::string_view description) {
    const std::map<std::string, at::Tensor> kept = std::exchange(kept_, {});
    std::istringstream lines{std::string(description)};
    lines.imbue(std::locale::classic());
    std::vector<std::string> renewed;
    for (std::string name; lines >> std::quoted(name);) {
      bool is_trainable = false;
      bool has_new_memory = false;
      int type = 0;
      std::size_t dimensions = 0;
      lines >> is_trainable >> has_new_memory >> type >> dimensions;
      std::vector<std::int64_t> shape(dimensions);
      for (std::int64_t& extent : shape) lines >> extent;
      std::vector<std::int64_t> strides(dimensions);
      for (std::int64_t& stride : strides) lines >> stride;

      const auto& infos = snapshot.table.tensors;
      const auto info = std::ranges::find(infos, name, &distinit::detail::TensorInfo::name);
      if (info == infos.end()) {
        throw Error(ErrorKind::input, c10::str("leaf 0 has assigned to '", name,
                                               "', which this rank lacks; add it on all ranks"));
      }
      const at::Tensor& tensor = snapshot.tensors[info - infos.begin()];
      if (has_new_memory) {
        const at::Tensor fresh = at::empty_strided(
            shape, strides, tensor.options().dtype(static_cast<at::ScalarType>(type)));
        const auto kept_values = kept.find(name);
        if (kept_values != kept.end() && has_same_form(kept_values->second, fresh))
          fresh.copy_(kept_values->second);
        tensor.set_data(fresh);
        renewed.push_back(name);
      }
      if (info->is_parameter) tensor.requires_grad_(is_trainable);
    }
    return renewed;
  }

 private:
  static bool has_same_form(const at::Tensor& one, const at::Tensor& other) {
    return one.scalar_type() == other.scalar_type() && one.sizes() == other.sizes();
  }

  static bool is_same_memory(const at::Tensor& one, const at::Tensor& other) {
    return has_same_form(one, other) && one.strides() == other.strides() &&
           one.is_alias_of(other) && one.storage_offset() == other.storage_offset();
  }

  /// By name, the values that this rank's first micro-batch has assigned.
  std::map<std::string, at::Tensor> kept_;
};

}  // namespace distinit::torch::detail
