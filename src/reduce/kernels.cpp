#include "reduce/kernels.hpp"

#include <algorithm>
#include <array>

#include "support/cache_line.hpp"

namespace distinit::detail {
namespace {

/// No program needs a deeper stack: one entry for each bit of a leaf number, and the new input.
constexpr std::size_t deepest_stack = 33;
/// Short enough that the sums in between stay in the first-level cache.
constexpr std::size_t block_bytes = 1024;

/// a + (b + (c + ...)), which is how a new leaf joins the partials before it.
template <class W, std::same_as<W>... Later>
DISTINIT_VECTOR_CLONES void add_chain(W* sum, W* copy, std::size_t count, const W* first,
                                      const Later*... later) {
  if (copy == nullptr) {
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i) sum[i] = canonical(first[i] + (later[i] + ...));
  } else {
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i)
      copy[i] = sum[i] = canonical(first[i] + (later[i] + ...));
  }
}

template <class W>
void add_block(std::span<const W* const> inputs, std::span<const std::uint8_t> merges, W* sum,
               W* copy, std::size_t offset, std::size_t count) {
  alignas(64) std::array<std::array<W, block_bytes / sizeof(W)>, deepest_stack> between;
  std::array<const W*, deepest_stack> stack;
  std::size_t depth = 0;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    stack[depth++] = inputs[input] + offset;
    for (int merge = 0; merge < merges[input]; ++merge, --depth) {
      const bool is_last = depth == 2 && input + 1 == inputs.size();
      W* const result = is_last ? sum + offset : between[depth - 2].data();
      add_chain(result, is_last && copy != nullptr ? copy + offset : nullptr, count,
                stack[depth - 2], stack[depth - 1]);
      stack[depth - 2] = result;
    }
  }
}

template <Summable T>
DISTINIT_VECTOR_CLONES void widen_each(const T* values, Wide<T>* wide, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) wide[i] = widened(values[i]);
}

template <Summable T>
DISTINIT_VECTOR_CLONES void narrow_each(const Wide<T>* wide, T* values, std::size_t count) {
  DISTINIT_INDEPENDENT_ITERATIONS
  for (std::size_t i = 0; i < count; ++i) values[i] = narrowed<T>(wide[i]);
}

template <class W>
void add_stretch(std::span<const W* const> inputs, std::span<const std::uint8_t> merges, W* sum,
                 W* copy, std::size_t first, std::size_t last) {
  const auto chain_of = [&](auto... input) {
    add_chain(sum + first, copy != nullptr ? copy + first : nullptr, last - first,
              (inputs[input] + first)...);
  };
  const std::size_t chain = merges[inputs.size() - 1] + 1U == inputs.size() ? inputs.size() : 0;
  if (chain == 2) return chain_of(0, 1);
  if (chain == 3) return chain_of(0, 1, 2);
  if (chain == 4) return chain_of(0, 1, 2, 3);

  constexpr std::size_t block = block_bytes / sizeof(W);
  for (std::size_t offset = first; offset < last; offset += block) {
    add_block(inputs, merges, sum, copy, offset, std::min(block, last - offset));
  }
}

}  // namespace

template <class W>
void add_partials(std::span<const W* const> inputs, std::span<const std::uint8_t> merges, W* sum,
                  std::size_t count, W* copy) {
  if (inputs.size() == 1) {
    narrow_each<W>(inputs[0], sum, count);
    if (copy != nullptr) narrow_each<W>(sum, copy, count);
    return;
  }
  const std::size_t head = values_before_line(sum, count);
  add_stretch(inputs, merges, sum, copy, 0, head);
  add_stretch(inputs, merges, sum, copy, head, count);
}

template <Summable T>
void widen(const T* values, Wide<T>* wide, std::size_t count) {
  widen_each(values, wide, count);
}

template <Summable T>
void narrow(const Wide<T>* wide, T* values, std::size_t count) {
  narrow_each(wide, values, count);
}

template void add_partials(std::span<const float* const>, std::span<const std::uint8_t>, float*,
                           std::size_t, float*);
template void add_partials(std::span<const double* const>, std::span<const std::uint8_t>, double*,
                           std::size_t, double*);
template void widen(const float*, float*, std::size_t);
template void widen(const double*, double*, std::size_t);
template void widen(const Float16*, float*, std::size_t);
template void widen(const BFloat16*, float*, std::size_t);
template void narrow(const float*, float*, std::size_t);
template void narrow(const double*, double*, std::size_t);
template void narrow(const float*, Float16*, std::size_t);
template void narrow(const float*, BFloat16*, std::size_t);

}  // namespace distinit::detail
