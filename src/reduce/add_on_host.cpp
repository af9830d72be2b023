#include "reduce/add_on_host.hpp"

#include <algorithm>
#include <array>

#include "support/copies.hpp"

namespace distinit::detail {
namespace {

/// Adds `count` wide `values` of the new leaf, which belong `offset` bytes into each buffer.
void merge_wide_values(const Merge& merge, const Reduction& reduction, const std::byte* values,
                       std::size_t offset, std::size_t count, bool fits_cache) {
  std::byte* const result = pointer_to<std::byte>(merge.result.address) + offset;
  const std::size_t earlier_partials = merge.inputs.size();
  if (earlier_partials == 0) {
    const std::span bytes(values, count * reduction.wide_bytes());
    if (!fits_cache) return copy_non_temporal(bytes, result);
    std::ranges::copy(bytes, result);
    return;
  }
  std::array<const std::byte*, deepest_stack> inputs;
  for (std::size_t i = 0; i < earlier_partials; ++i)
    inputs[i] = pointer_to<std::byte>(merge.inputs[i].address) + offset;
  inputs[earlier_partials] = values;
  // All merges follow the last input, which gives a + (b + (c + leaf)).
  std::array<std::uint8_t, deepest_stack> merges{};
  merges[earlier_partials] = static_cast<std::uint8_t>(earlier_partials);
  reduction.reduce(std::span(inputs).first(earlier_partials + 1), merges, result, count);
}

}  // namespace

void add_on_host(LeafStack& stack, const Reduction& reduction, int leaf, std::size_t tensor,
                 const void* values) {
  const SumLayout& layout = stack.layout();
  const std::size_t count = layout[tensor].elements;
  const Merge& merge = stack.host_merge_for(leaf);
  const std::size_t offset = layout[tensor].total_offset;
  const bool fits_cache = layout.partial_bytes() <= largest_cached_bytes;

  // The ranks sum the padding too, where leftover subnormal numbers would be slow.
  if (const std::size_t padding = layout.padded(count) - count) {
    std::fill_n(
        pointer_to<std::byte>(merge.result.address) + offset + count * reduction.wide_bytes(),
        padding * reduction.wide_bytes(), std::byte{0});
  }

  const auto* const bytes = static_cast<const std::byte*>(values);
  if (bytes != nullptr && !reduction.widens())
    return merge_wide_values(merge, reduction, bytes, offset, count, fits_cache);

  // Zeros and 16-bit values go through a small block that stays in the first-level cache.
  alignas(64) std::array<std::byte, 8192> block{};
  const std::size_t elements_per_block = block.size() / reduction.wide_bytes();
  for (std::size_t done = 0; done < count; done += elements_per_block) {
    const std::size_t length = std::min(elements_per_block, count - done);
    if (bytes != nullptr)
      reduction.widen(bytes + done * reduction.element_bytes(), block.data(), length);
    merge_wide_values(merge, reduction, block.data(), offset + done * reduction.wide_bytes(),
                      length, fits_cache);
  }
}

}  // namespace distinit::detail
