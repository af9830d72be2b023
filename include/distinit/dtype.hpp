#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace distinit {

/// The bits of an IEEE binary16 number, laid out as `__half` and `at::Half` are.
struct Float16 {
  std::uint16_t bits;
};

/// The bits of a bfloat16 number, laid out as `__nv_bfloat16` and `at::BFloat16` are.
struct BFloat16 {
  std::uint16_t bits;
};

/// The type of a tensor's elements.
enum class DType {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
};

/// The element types that can be summed.
template <class T>
concept Summable = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, Float16> ||
                   std::same_as<T, BFloat16>;

/// The element types that have a `DType`.
template <class T>
concept Element = Summable<T> || std::integral<T> || std::same_as<T, std::byte>;

/// The `DType` of a C++ type.
template <Element T>
[[nodiscard]] constexpr DType dtype_of() noexcept {
  if constexpr (std::same_as<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::same_as<T, Float16>) {
    return DType::float16;
  } else if constexpr (std::same_as<T, BFloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == 4 ? DType::float32 : DType::float64;
  } else {
    // Plain char counts as unsigned, since its sign depends on the processor.
    constexpr bool is_signed = std::is_signed_v<T> && !std::same_as<T, char>;
    constexpr DType narrowest = is_signed ? DType::int8 : DType::uint8;
    return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
  }
}

/// The type's name, such as "float32".
[[nodiscard]] std::string_view name_of(DType dtype) noexcept;

/// The size of one element in bytes.
[[nodiscard]] std::size_t size_of(DType dtype) noexcept;

}  // namespace distinit
