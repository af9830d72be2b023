#pragma once

#include <cstddef>
#include <distinit/sum.hpp>
#include <span>
#include <string>
#include <vector>

#include "collective/call.hpp"

namespace distinit::detail {

/// What a TreeSum expects, on the CPU or on a GPU: which leaf comes next, and its tensors' sizes.
class LeafLedger {
 public:
  /// Throws if there is no leaf, or the sizes are past the limit.
  LeafLedger(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label);

  [[nodiscard]] LeafRange own_leaves() const noexcept { return own_; }
  [[nodiscard]] std::span<const std::size_t> sizes() const noexcept { return sizes_; }
  [[nodiscard]] std::size_t elements() const noexcept { return elements_; }

  /// Throws unless `leaf` is the next, and its tensors fit.
  template <class Tensor>
  void check_leaf(int leaf, std::span<const Tensor> tensors, bool may_be_empty) const {
    check_turn(leaf);
    refuse_leaf_if(leaf, misfit(tensors, may_be_empty));
  }

  void count_leaf() noexcept { ++added_; }
  void reset() noexcept { added_ = 0; }

  /// Why the sum cannot be finished into `totals`; empty if it can.
  template <class Tensor>
  [[nodiscard]] std::string finish_problem(std::span<const Tensor> totals) const {
    return describe_unfinished("TreeSum::finish", misfit(totals, /*may_be_empty=*/false));
  }

  /// The same for a call of this `kind`, which has no total to check.
  [[nodiscard]] std::string missing_leaf(std::string_view kind) const {
    return describe_unfinished(kind, "");
  }

  /// The collective call that finishes the sum. It refers to this object and to `failure`.
  [[nodiscard]] Call call(std::string_view kind, DType dtype, std::string_view failure = {}) const;

 private:
  /// Empty if the tensors have the sizes.
  template <class Tensor>
  [[nodiscard]] std::string misfit(std::span<const Tensor> tensors, bool may_be_empty) const {
    if (tensors.size() != sizes_.size()) return describe_count(tensors.size());
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      const std::size_t size = tensors[i].size();
      if (size != sizes_[i] && (size > 0 || !may_be_empty)) return describe_size(i, size);
    }
    return "";
  }

  void check_turn(int leaf) const;
  static void refuse_leaf_if(int leaf, const std::string& problem);
  [[nodiscard]] std::string describe_count(std::size_t tensors) const;
  [[nodiscard]] std::string describe_size(std::size_t tensor, std::size_t size) const;
  [[nodiscard]] std::string describe_unfinished(std::string_view kind,
                                                const std::string& total_problem) const;

  LeafRange own_;
  std::vector<std::size_t> sizes_;
  std::size_t elements_;
  StoredLabel label_;
  std::string layout_;
  int added_ = 0;
};

}  // namespace distinit::detail
