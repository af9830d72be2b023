#pragma once

#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/op.hpp>
#include <type_traits>

#include "support/vectorize.hpp"

// The arithmetic on one element of a reduction, shared by the CPU's loops and the GPU's kernels.

namespace distinit::detail {

/// The "wide" type, in which a `T` is added: float for the 16-bit floats, and otherwise `T` itself.
template <class T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

constexpr DType wide_type_of(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 ? DType::float32 : dtype;
}

/// Processors disagree on which NaN an addition returns, so every NaN in a total becomes this one.
DISTINIT_HOST_DEVICE inline float canonical(float value) {
  return value == value ? value : same_bits<float>(0x7FC00000U);
}

DISTINIT_HOST_DEVICE inline double canonical(double value) {
  return value == value ? value : same_bits<double>(std::uint64_t{0x7FF8} << 48U);
}

/// Converts a value to its wide type, which is always exact.
DISTINIT_HOST_DEVICE inline float widened(float value) { return value; }

DISTINIT_HOST_DEVICE inline double widened(double value) { return value; }

DISTINIT_HOST_DEVICE inline float widened(BFloat16 value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16U);
}

DISTINIT_HOST_DEVICE inline float widened(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  const auto subnormal =
      same_bits<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  // The exponent's bias grows by 112; infinity and NaN move twice as far, to the top.
  const std::uint32_t normal = (magnitude << 13U) + ((magnitude >= 0x7C00U ? 224U : 112U) << 23U);
  return same_bits<float>(sign | (magnitude < 0x400U ? subnormal : normal));
}

/// `bits >> shift`, rounded to nearest with ties to even.
DISTINIT_HOST_DEVICE inline std::uint32_t rounded_shift(std::uint32_t bits, unsigned shift) {
  return (bits + ((1U << (shift - 1)) - 1) + ((bits >> shift) & 1U)) >> shift;
}

DISTINIT_HOST_DEVICE inline std::uint16_t float16_bits(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  // Floats next to 0.5 are 2^-24 apart, as half's subnormals are, so the addition rounds.
  const std::uint32_t subnormal =
      same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3F000000U;
  const std::uint32_t normal = rounded_shift(magnitude - (112U << 23U), 13);
  const std::uint32_t finite = magnitude < (113U << 23U) ? subnormal : normal;
  const std::uint32_t result = ((bits >> 16U) & 0x8000U) | (finite < 0x7C00U ? finite : 0x7C00U);
  return static_cast<std::uint16_t>(value == value ? result : 0x7E00U);
}

/// Rounds a total to the caller's type, to nearest with ties to even. A NaN becomes canonical.
template <Summable T>
DISTINIT_HOST_DEVICE inline T narrowed(Wide<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {float16_bits(value)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = same_bits<std::uint32_t>(canonical(value));
    return {static_cast<std::uint16_t>(rounded_shift(bits, 16))};
  } else {
    return canonical(value);
  }
}

/// Applies the operation to two values. Swapping them changes no bit, once a NaN has been made
/// canonical. For that reason min and max treat -0 as less than +0.
template <Op Kind, std::floating_point T>
DISTINIT_HOST_DEVICE inline T combined(T lower, T upper) {
  if constexpr (Kind == Op::sum) {
    return lower + upper;
  } else if constexpr (Kind == Op::product) {
    return canonical(lower * upper);
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    const bool lower_is_less = lower < upper || (lower == upper && same_bits<Bits>(lower) < 0);
    const T chosen = lower_is_less == (Kind == Op::min) ? lower : upper;
    return canonical(lower != lower || upper != upper ? lower + upper : chosen);
  }
}

template <Op Kind, std::integral T>
DISTINIT_HOST_DEVICE inline T combined(T lower, T upper) {
  // This type is unsigned and no narrower than int, so an overflow wraps around.
  using Word = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
  if constexpr (Kind == Op::sum) return static_cast<T>(Word(lower) + Word(upper));
  if constexpr (Kind == Op::product) return static_cast<T>(Word(lower) * Word(upper));
  return (lower < upper) == (Kind == Op::min) ? lower : upper;
}

/// Booleans are reduced as bytes, by this operation.
constexpr Op op_for_booleans(Op op) { return op == Op::sum || op == Op::max ? Op::max : Op::min; }

/// Calls `work` with a value of the type that holds an element of `dtype`.
auto with_reduced_type(DType dtype, const auto& work) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8:
      return work(std::uint8_t{});
    case DType::uint16:
      return work(std::uint16_t{});
    case DType::uint32:
      return work(std::uint32_t{});
    case DType::uint64:
      return work(std::uint64_t{});
    case DType::int8:
      return work(std::int8_t{});
    case DType::int16:
      return work(std::int16_t{});
    case DType::int32:
      return work(std::int32_t{});
    case DType::int64:
      return work(std::int64_t{});
    case DType::float16:
      return work(Float16{});
    case DType::bfloat16:
      return work(BFloat16{});
    case DType::float32:
      return work(float{});
    default:
      return work(double{});
  }
}

}  // namespace distinit::detail
