#include "reduce/reduction.hpp"

#include <algorithm>
#include <array>

#include "reduce/kernels.hpp"
#include "support/copies.hpp"

namespace distinit::detail {
namespace {

template <Op Kind, class T>
void combine_pair(const std::byte* lower, const std::byte* upper, std::byte* result,
                  std::size_t bytes) {
  if constexpr (Kind == Op::sum && std::floating_point<T>) {
    const std::array inputs{lower, upper};
    add_chain<T>(inputs, result, bytes / sizeof(T), nullptr);
  } else {
    const auto* const first = reinterpret_cast<const T*>(lower);
    const auto* const second = reinterpret_cast<const T*>(upper);
    auto* const both = reinterpret_cast<T*>(result);
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < bytes / sizeof(T); ++i)
      both[i] = combined<Kind>(first[i], second[i]);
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

/// No program needs a deeper stack: one entry for each bit of a leaf number, and the new input.
constexpr std::size_t deepest_stack = 33;
/// Short enough that the results in between stay in the first-level cache.
constexpr std::size_t block_bytes = 1024;

void reduce_block(Combine combine, std::span<const std::byte* const> inputs,
                  std::span<const std::uint8_t> merges, std::size_t offset,
                  std::span<std::byte> result) {
  alignas(64) std::array<std::array<std::byte, block_bytes>, deepest_stack> between;
  std::array<const std::byte*, deepest_stack> stack;
  std::size_t depth = 0;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    stack[depth++] = inputs[input] + offset;
    for (int merge = 0; merge < merges[input]; ++merge, --depth) {
      const bool is_last = depth == 2 && input + 1 == inputs.size();
      std::byte* const merged = is_last ? result.data() : between[depth - 2].data();
      combine(stack[depth - 2], stack[depth - 1], merged, result.size());
      stack[depth - 2] = merged;
    }
  }
}

template <Summable T>
void narrow_as(const std::byte* wide, std::byte* values, std::size_t count) {
  narrow(reinterpret_cast<const Wide<T>*>(wide), reinterpret_cast<T*>(values), count);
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
      is_float_sum_(op == Op::sum && dtype >= DType::float16),
      combine_(combine_for(dtype, op)) {}

void Reduction::reduce(std::span<const std::byte* const> inputs,
                       std::span<const std::uint8_t> merges, std::byte* result, std::size_t count,
                       std::byte* copy) const {
  const bool is_double = dtype_ == DType::float64;
  const bool is_chain = merges[inputs.size() - 1] + 1U == inputs.size();
  if (is_chain && inputs.size() <= longest_chain &&
      (is_float_sum_ || (inputs.size() == 1 && dtype_ >= DType::float16))) {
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
    return detail::widen(reinterpret_cast<const Float16*>(values), floats, count);
  detail::widen(reinterpret_cast<const BFloat16*>(values), floats, count);
}

void Reduction::narrow(const std::byte* wide, std::byte* values, std::size_t count) const {
  if (dtype_ == DType::float16) return narrow_as<Float16>(wide, values, count);
  if (dtype_ == DType::bfloat16) return narrow_as<BFloat16>(wide, values, count);
  std::copy_n(wide, count * element_bytes_, values);
}

}  // namespace distinit::detail
