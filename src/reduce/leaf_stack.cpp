#include "reduce/leaf_stack.hpp"

#include <algorithm>

#include "support/copies.hpp"

namespace distinit::detail {

void LeafStack::reset(std::size_t bytes, std::byte* bottom) noexcept {
  bytes_ = bytes;
  bottom_ = bottom;
  subtrees_.clear();
}

std::byte* LeafStack::buffer_at(std::size_t depth) {
  return depth == 0 && bottom_ != nullptr ? bottom_ : buffers_[depth].room_for<std::byte>(bytes_);
}

void LeafStack::push(int leaf, std::byte* result) {
  // Allocate before anything changes.
  next_subtrees_ = subtrees_;
  const int merges = push_subtree(next_subtrees_, {leaf, leaf + 1}, leaves_);
  const std::size_t top = next_subtrees_.size() - 1;
  partials_[top] = result != nullptr ? result : buffer_at(top);
  merges_ = merges;
  subtrees_.swap(next_subtrees_);
}

void LeafStack::add(const Reduction& reduction, const void* values, std::size_t count,
                    std::size_t offset) {
  const auto* const bytes = static_cast<const std::byte*>(values);
  if (bytes != nullptr && !reduction.widens()) return add_wide(reduction, bytes, count, offset);

  alignas(64) std::array<std::byte, 8192> block{};
  const std::size_t longest = block.size() / reduction.wide_bytes();
  for (std::size_t done = 0; done < count; done += longest) {
    const std::size_t length = std::min(longest, count - done);
    if (bytes != nullptr)
      reduction.widen(bytes + done * reduction.element_bytes(), block.data(), length);
    add_wide(reduction, block.data(), length, offset + done * reduction.wide_bytes());
  }
}

void LeafStack::add_wide(const Reduction& reduction, const std::byte* values, std::size_t count,
                         std::size_t offset) {
  const std::size_t top = subtrees_.size() - 1;
  std::byte* const sum = partials_[top] + offset;
  if (merges_ == 0) {
    const std::span bytes(values, count * reduction.wide_bytes());
    if (bytes_ > largest_cached_bytes) return copy_non_temporal(bytes, sum);
    std::ranges::copy(bytes, sum);
    return;
  }
  std::array<const std::byte*, deepest> inputs;
  std::array<std::uint8_t, deepest> program{};
  for (std::size_t i = 0; i < merges_; ++i) inputs[i] = buffer_at(top + i) + offset;
  inputs[merges_] = values;
  program[merges_] = static_cast<std::uint8_t>(merges_);
  reduction.reduce(std::span(inputs).first(merges_ + 1), program, sum, count);
}

}  // namespace distinit::detail
