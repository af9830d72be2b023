#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <span>
#include <string>
#include <vector>

#include "reduce/layout.hpp"

namespace distinit::detail {

/// The step driver's list of a model's parameters and buffers, as they were when the step began.
/// The framework supplies a `TensorTable` for each step. This class adds what the driver remembers
/// from earlier steps, and decides which parameters are summed.
class StepTable {
 public:
  struct Entry : TensorInfo {
    /// A hash of the name, by which ranks refer to the tensor.
    std::uint64_t key = 0;
    /// Whether the gradient is summed. A parameter stays in the sum after it is frozen, since a
    /// micro-batch may unfreeze it.
    bool is_summed = false;
    /// True until a step has been finished with this tensor.
    bool is_new = true;
    bool is_running_statistic = false;
    /// A hash of the type and the shape.
    std::uint64_t form_hash = 0;

    /// Such as "parameter '0.weight'".
    [[nodiscard]] std::string title() const;
    /// Such as "torch.float32 [2, 3]".
    [[nodiscard]] std::string form() const;
  };

  /// Without `sums_gradients`, no parameter is summed by the driver.
  explicit StepTable(bool sums_gradients) : sums_gradients_(sums_gradients) {}

  /// Takes a newer table. Throws if a parameter that must be summed has no summable type.
  void update(TensorTable table);
  /// Clears `is_new` of every entry, at the end of a step.
  void mark_all_as_old();
  /// Increases whenever an entry changes, so that what follows from the entries can be kept until
  /// then.
  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  /// The framework's own table, from the latest `update`.
  [[nodiscard]] const TensorTable& given() const { return given_; }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] const Entry& operator[](std::size_t index) const { return entries_[index]; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] const std::vector<NormalizationLayer>& normalization_layers() const {
    return given_.normalization_layers;
  }
  /// The indices of the parameters whose gradients are summed.
  [[nodiscard]] TensorIndices summed() const { return summed_; }
  [[nodiscard]] std::span<const GradientForm> gradient_forms() const { return gradient_forms_; }

  /// Compares this table with the model as it is `now`. Returns an error message if the step has
  /// made a change that cannot be undone, such as a new parameter, or else "".
  [[nodiscard]] std::string irreversible_change(const TensorTable& now, std::int64_t step) const;

 private:
  bool sums_gradients_;
  TensorTable given_;
  std::uint64_t generation_ = 1;
  std::vector<Entry> entries_;
  std::vector<std::size_t> summed_;
  std::vector<GradientForm> gradient_forms_;
};

/// The error message for a micro-batch that has written to a sharded tensor.
[[nodiscard]] std::string describe_write_to_shard(const TensorInfo& tensor, std::int64_t step);

}  // namespace distinit::detail
