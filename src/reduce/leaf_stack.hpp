#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "reduce/reduction.hpp"
#include "reduce/tree.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

/// The sums of the whole subtrees among the leaves that a rank has added so far, as wide values.
class LeafStack {
 public:
  explicit LeafStack(int leaves) : leaves_(leaves) {}

  [[nodiscard]] int leaves() const { return leaves_; }

  /// Drops all leaves. From now on a partial has `bytes`, and the first is in `bottom` if given.
  void reset(std::size_t bytes, std::byte* bottom = nullptr) noexcept;

  [[nodiscard]] std::span<const std::byte* const> partials() const {
    return {partials_.data(), subtrees_.size()};
  }

  /// The buffer of the first partial, which can take the total in its place.
  [[nodiscard]] std::byte* bottom() { return buffer_at(0); }

  /// Begins the next leaf. The partial that it ends goes to `result` if given, which must then be
  /// the last leaf. The earlier partials stay as they are, so its tensors can be added again.
  void push(int leaf, std::byte* result = nullptr);

  /// Adds one of that leaf's tensors to all the partials that it completes, in one pass. It lies
  /// `offset` bytes into each. Null stands for zeros.
  void add(const Reduction& reduction, const void* values, std::size_t count, std::size_t offset);

 private:
  static constexpr std::size_t deepest = 64;

  [[nodiscard]] std::byte* buffer_at(std::size_t depth);
  void add_wide(const Reduction& reduction, const std::byte* values, std::size_t count,
                std::size_t offset);

  int leaves_;
  std::size_t bytes_ = 0;
  std::byte* bottom_ = nullptr;
  std::vector<LeafSpan> subtrees_;
  std::vector<LeafSpan> next_subtrees_;
  /// How many partials the current leaf completes.
  std::size_t merges_ = 0;
  std::array<Buffer, deepest> buffers_;
  std::array<std::byte*, deepest> partials_{};
};

}  // namespace distinit::detail
