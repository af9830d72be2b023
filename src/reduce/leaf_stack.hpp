#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "reduce/kernels.hpp"
#include "reduce/reduction.hpp"
#include "reduce/tree.hpp"
#include "support/buffer.hpp"
#include "support/copies.hpp"

namespace distinit::detail {

/// The sums of the whole subtrees among the leaves that a rank has added so far.
template <Summable T>
class LeafStack {
 public:
  using W = Wide<T>;

  /// A leaf is a list of tensors with these numbers of elements, kept end to end.
  LeafStack(int leaves, std::span<const std::size_t> sizes)
      : leaves_(leaves), sizes_(sizes.begin(), sizes.end()) {
    for (const std::size_t size : sizes_) elements_ += size;
  }

  [[nodiscard]] int leaves() const { return leaves_; }
  [[nodiscard]] std::size_t elements() const { return elements_; }

  [[nodiscard]] const Reduction& reduction() const { return reduction_; }
  [[nodiscard]] std::span<const std::byte* const> partials() const {
    return {partials_.data(), subtrees_.size()};
  }

  /// The buffer of the first partial, which can take the total in its place.
  [[nodiscard]] W* bottom() { return buffer_at(0); }

  /// Adds the next leaf to all the partials that it completes, in one pass. An empty tensor is
  /// zeros.
  void push(int leaf, std::span<const std::span<const T>> tensors) {
    // Allocate before anything changes.
    next_subtrees_ = subtrees_;
    const std::size_t merges = push_subtree(next_subtrees_, {leaf, leaf + 1}, leaves_);
    W* const sum = buffer_at(next_subtrees_.size() - 1);
    subtrees_.swap(next_subtrees_);

    std::size_t offset = 0;
    for (std::size_t i = 0; i < sizes_.size(); offset += sizes_[i++]) {
      if constexpr (std::is_same_v<T, W>) {
        if (!tensors[i].empty()) {
          add(merges, tensors[i], sum, offset);
          continue;
        }
      }
      add_in_blocks(merges, tensors[i], sizes_[i], sum, offset);
    }
  }

  void clear() noexcept { subtrees_.clear(); }

 private:
  static constexpr std::size_t deepest = 64;

  W* buffer_at(std::size_t depth) {
    W* const buffer = buffers_[depth].template room_for<W>(elements_);
    partials_[depth] = reinterpret_cast<std::byte*>(buffer);
    return buffer;
  }

  /// The `merges` partials that `values` completes start at the top of the new stack.
  void add(std::size_t merges, std::span<const W> values, W* sum, std::size_t offset) {
    if (merges == 0) {
      if (elements_ * sizeof(W) > largest_cached_bytes)
        return copy_non_temporal(std::as_bytes(values), sum + offset);
      std::ranges::copy(values, sum + offset);
      return;
    }
    std::array<const std::byte*, deepest> inputs;
    std::array<std::uint8_t, deepest> program{};
    for (std::size_t i = 0; i < merges; ++i)
      inputs[i] = partials_[subtrees_.size() - 1 + i] + offset * sizeof(W);
    inputs[merges] = std::as_bytes(values).data();
    program[merges] = static_cast<std::uint8_t>(merges);
    reduction_.reduce(std::span(inputs).first(merges + 1), program,
                      reinterpret_cast<std::byte*>(sum + offset), values.size());
  }

  void add_in_blocks(std::size_t merges, std::span<const T> values, std::size_t size, W* sum,
                     std::size_t offset) {
    std::array<W, 2048> block{};
    for (std::size_t done = 0; done < size; done += block.size()) {
      const std::size_t count = std::min(block.size(), size - done);
      if (!values.empty()) widen(values.data() + done, block.data(), count);
      add(merges, std::span(block).first(count), sum, offset + done);
    }
  }

  Reduction reduction_{dtype_of<T>(), Op::sum};
  int leaves_;
  std::vector<std::size_t> sizes_;
  std::size_t elements_ = 0;
  std::vector<LeafSpan> subtrees_;
  std::vector<LeafSpan> next_subtrees_;
  std::array<Buffer, deepest> buffers_;
  std::array<const std::byte*, deepest> partials_{};
};

}  // namespace distinit::detail
