#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "reduce/gradient_form.hpp"
#include "reduce/reducer.hpp"

namespace distinit::detail {

/// Where a step's gradients lie in one buffer of wide values, which is sent from its start.
class GradientLayout {
 public:
  /// Neighbouring gradients that add as one type.
  struct Run {
    DType dtype;
    std::size_t offset;
    std::size_t bytes;
  };

  /// Each gradient starts on a cache line, as a tensor of its own does. Some kernels round
  /// differently at other addresses.
  struct Slot {
    GradientForm form;
    std::size_t offset = 0;
    std::size_t bytes = 0;
  };

  GradientLayout() = default;
  explicit GradientLayout(std::span<const GradientForm> forms);

  [[nodiscard]] bool has_forms(std::span<const GradientForm> forms) const;
  /// Goes back to the first order: in reverse, which is roughly that of a backward pass.
  void forget_order();
  /// Puts the gradients with low keys first. Those of float64 always follow the rest.
  void sort_by(std::span<const std::uint32_t> keys);

  [[nodiscard]] std::size_t size() const { return slots_.size(); }
  [[nodiscard]] const Slot& operator[](std::size_t index) const { return slots_[index]; }
  /// The gradients' indices, from the buffer's start to its end.
  [[nodiscard]] std::span<const std::size_t> order() const { return order_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Equal for equal layouts.
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

  /// Those that cover the gradients which are `chosen`, by index.
  [[nodiscard]] std::vector<Run> runs_of(const std::vector<bool>& chosen) const;
  [[nodiscard]] std::vector<Run> runs() const { return runs_of(std::vector(size(), true)); }

 private:
  std::vector<Slot> slots_;
  std::vector<std::size_t> order_;
  std::size_t bytes_ = 0;
  std::uint64_t hash_ = 0;
};

/// The data of a collective that has opened: sums these runs of `partials` into `totals`.
Task sum_runs(Reducer& reducer, std::span<const GradientLayout::Run> runs,
              std::span<const std::byte* const> partials, std::byte* totals,
              const Reducer::Supply* supply = nullptr);

}  // namespace distinit::detail
