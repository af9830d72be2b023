#include "reduce/merge_on_host.hpp"

#include <algorithm>

#include "reduce/reduction.hpp"

namespace distinit::detail {

void merge_on_host(const Merge& merge, const Addition& addition) {
  const Reduction reduction(merge.dtype, merge.op);
  // Zeros and 16-bit values go through small blocks that stay in the cache.
  constexpr std::size_t elements_per_block = 2048;
  const std::size_t block_bytes = elements_per_block * reduction.wide_bytes();
  std::vector<std::byte> blocks(merge.inputs.size() * block_bytes);
  std::vector<const std::byte*> inputs(merge.inputs.size());

  for (std::size_t done = 0; done < merge.elements; done += elements_per_block) {
    const std::size_t length = std::min(elements_per_block, merge.elements - done);
    const auto values_of = [&](const Partial& partial) {
      return pointer_to<std::byte>(partial.from(done, merge.dtype).address);
    };
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const Partial& input = merge.inputs[index];
      std::byte* const block = &blocks[index * block_bytes];
      const bool is_zero = input.address == 0;
      const bool needs_widening = !is_zero && input.is_narrow && reduction.widens();
      if (needs_widening) reduction.widen(values_of(input), block, length);
      inputs[index] = is_zero || needs_widening ? block : values_of(input);
    }
    reduction.reduce(inputs, addition.merges, values_of(merge.result), length);
  }
}

}  // namespace distinit::detail
