#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <string>
#include <vector>

#include "reduce/gradient_form.hpp"

namespace distinit::detail {

/// A model's `TensorTable` as a step began, and what the driver remembers of each tensor.
class StepTable {
 public:
  struct Entry : TensorInfo {
    /// A hash of the name, by which ranks refer to the tensor.
    std::uint64_t key = 0;
    /// A parameter that is frozen later stays in the sum, since a micro-batch may unfreeze it.
    bool is_summed = false;
    /// No step has been finished with this tensor yet.
    bool is_new = true;
    bool is_running_statistic = false;

    /// Such as "parameter '0.weight'".
    [[nodiscard]] std::string title() const;
    /// Such as "torch.float32 [2, 3]".
    [[nodiscard]] std::string form() const;
  };

  /// Takes over a newer table. Throws if a parameter that must be summed has no summable type.
  void update(TensorTable table);
  /// At the end of a step.
  void mark_all_as_old();

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] const Entry& operator[](std::size_t index) const { return entries_[index]; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] const std::vector<NormalizationLayer>& normalization_layers() const {
    return normalization_layers_;
  }
  /// The indices of the parameters whose gradients are summed.
  [[nodiscard]] TensorIndices summed() const { return summed_; }
  [[nodiscard]] std::vector<GradientForm> gradient_forms() const;

  /// Why the step cannot be finished, if the model is `now` no longer the one of this table. The
  /// text is empty if it is the same.
  [[nodiscard]] std::string lasting_change(const TensorTable& now, std::int64_t step) const;

 private:
  std::vector<Entry> entries_;
  std::vector<NormalizationLayer> normalization_layers_;
  std::vector<std::size_t> summed_;
};

}  // namespace distinit::detail
