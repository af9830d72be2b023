#include "reduce/reduction.hpp"

#include <algorithm>
#include <array>

#include "reduce/summable.hpp"
#include "reduce/tree.hpp"
#include "support/cache_line.hpp"
#include "support/copies.hpp"

namespace distinit::detail {
namespace {

/// The most inputs that `add_chain` takes.
constexpr std::size_t longest_chain = 4;

template <class W, std::same_as<W>... Later>
DISTINIT_VECTOR_CLONES void add_each(W* sum, W* copy, std::size_t count, const W* first,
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
void add_range(std::span<const std::byte* const> inputs, W* sum, W* copy, std::size_t first,
               std::size_t last) {
  const auto input = [&](int index) { return reinterpret_cast<const W*>(inputs[index]) + first; };
  const auto chain_of = [&](auto... index) {
    add_each(sum + first, copy != nullptr ? copy + first : nullptr, last - first, input(index)...);
  };
  if (inputs.size() == 2) return chain_of(0, 1);
  if (inputs.size() == 3) return chain_of(0, 1, 2);
  if (inputs.size() == 4) return chain_of(0, 1, 2, 3);
  // With one input there is nothing to add. For a wide type, this copies and makes NaNs canonical.
  narrow_each<W>(input(0), sum + first, last - first);
  if (copy != nullptr) narrow_each<W>(sum + first, copy + first, last - first);
}

/// Computes a + (b + (c + ...)) for floats or doubles, which is how a new leaf joins the partial
/// sums before it. The result goes to `sum`, and also to `copy` unless that is null.
template <class W>
void add_chain(std::span<const std::byte* const> inputs, std::byte* sum, std::size_t count,
               std::byte* copy) {
  auto* const values = reinterpret_cast<W*>(sum);
  // The second range starts on a cache line, so that no vector store spans two lines.
  const std::size_t head = values_before_line(values, count);
  add_range(inputs, values, reinterpret_cast<W*>(copy), /*first=*/0, head);
  add_range(inputs, values, reinterpret_cast<W*>(copy), head, count);
}

template <Op Kind, class T>
void combine_pair(const std::byte* lower, const std::byte* upper, std::byte* result,
                  std::size_t bytes) {
  if constexpr (Kind == Op::sum && std::floating_point<T>) {
    const std::array inputs{lower, upper};
    add_chain<T>(inputs, result, bytes / sizeof(T), /*copy=*/nullptr);
  } else {
    const auto* const first = reinterpret_cast<const T*>(lower);
    const auto* const second = reinterpret_cast<const T*>(upper);
    auto* const output = reinterpret_cast<T*>(result);
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < bytes / sizeof(T); ++i)
      output[i] = combined<Kind>(first[i], second[i]);
  }
}

template <class T>
Combine combine_for(Op op) {
  if (op == Op::min) return combine_pair<Op::min, T>;
  if (op == Op::max) return combine_pair<Op::max, T>;
  return op == Op::product ? combine_pair<Op::product, T> : combine_pair<Op::sum, T>;
}

Combine combine_for(DType dtype, Op op) {
  return with_reduced_type(dtype, [&]<class T>(T /*value*/) {
    return combine_for<Wide<T>>(dtype == DType::boolean ? op_for_booleans(op) : op);
  });
}

/// A stack program runs on blocks of this size, so that intermediate results stay in the cache.
constexpr std::size_t block_bytes = 1024;

void reduce_block(Combine combine, std::span<const std::byte* const> inputs,
                  std::span<const std::uint8_t> merges, std::size_t offset,
                  std::span<std::byte> result) {
  alignas(cache_line_bytes) std::array<std::array<std::byte, block_bytes>, deepest_stack>
      intermediate;
  std::array<const std::byte*, deepest_stack> stack;
  std::size_t depth = 0;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    stack[depth++] = inputs[input] + offset;
    for (int merge = 0; merge < merges[input]; ++merge, --depth) {
      const bool is_last = depth == 2 && input + 1 == inputs.size();
      std::byte* const merged = is_last ? result.data() : intermediate[depth - 2].data();
      combine(stack[depth - 2], stack[depth - 1], merged, result.size());
      stack[depth - 2] = merged;
    }
  }
}

}  // namespace

std::string_view name_of(Op op) {
  constexpr std::array<std::string_view, 4> names{"sum", "min", "max", "product"};
  const auto index = static_cast<std::size_t>(op);
  return index < names.size() ? names[index] : "";
}

Reduction::Reduction(DType dtype, Op op)
    : dtype_(dtype),
      element_bytes_(size_of(dtype)),
      is_float_sum_(op == Op::sum && is_summable(dtype)),
      combine_(combine_for(dtype, op)) {}

void Reduction::reduce(std::span<const std::byte* const> inputs,
                       std::span<const std::uint8_t> merges, std::byte* result, std::size_t count,
                       std::byte* copy) const {
  const bool is_double = dtype_ == DType::float64;
  // A short chain a + (b + (c + d)) of floats has a kernel that needs no intermediate results.
  // A single input of floats takes it too, whatever the operation, so that NaNs become canonical.
  const bool is_chain = merges[inputs.size() - 1] + 1U == inputs.size();
  if (is_chain && inputs.size() <= longest_chain &&
      (is_float_sum_ || (inputs.size() == 1 && is_summable(dtype_)))) {
    return (is_double ? add_chain<double> : add_chain<float>)(inputs, result, count, copy);
  }

  const std::size_t bytes = count * wide_bytes();
  for (std::size_t offset = 0; offset < bytes; offset += block_bytes) {
    const std::span block(result + offset, std::min(block_bytes, bytes - offset));
    if (inputs.size() > 1) {
      reduce_block(combine_, inputs, merges, offset, block);
    } else if (inputs[0] != result) {
      std::copy_n(inputs[0] + offset, block.size(), block.data());
    }
    if (copy != nullptr) copy_between_cores(block, copy + offset);
  }
}

void Reduction::widen(const std::byte* values, std::byte* wide, std::size_t count) const {
  auto* const floats = reinterpret_cast<float*>(wide);
  if (dtype_ == DType::float16)
    return widen_each(reinterpret_cast<const Float16*>(values), floats, count);
  widen_each(reinterpret_cast<const BFloat16*>(values), floats, count);
}

void Reduction::narrow(const std::byte* wide, std::byte* values, std::size_t count) const {
  with_reduced_type(dtype_, [&]<class T>(T /*type*/) {
    if constexpr (Summable<T>) {
      // Even for float and double, this loop is faster than memcpy on data that is not cached.
      narrow_each(reinterpret_cast<const Wide<T>*>(wide), reinterpret_cast<T*>(values), count);
    } else {
      std::copy_n(wide, count * element_bytes_, values);
    }
  });
}

}  // namespace distinit::detail
