#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <distinit/dtype.hpp>

#include "reduce/arithmetic.hpp"

// Reads the elements of a tensor of any type, for an audit's statistics and its error messages.

namespace distinit::detail {

/// Calls `visit` with a value of the type in which `dtype` is stored.
template <class Visit>
auto with_element_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::int8:
      return visit(std::int8_t{});
    case DType::int16:
      return visit(std::int16_t{});
    case DType::int32:
      return visit(std::int32_t{});
    case DType::int64:
      return visit(std::int64_t{});
    case DType::uint16:
      return visit(std::uint16_t{});
    case DType::uint32:
      return visit(std::uint32_t{});
    case DType::uint64:
      return visit(std::uint64_t{});
    case DType::float16:
      return visit(Float16{});
    case DType::bfloat16:
      return visit(BFloat16{});
    case DType::float32:
      return visit(float{});
    case DType::float64:
      return visit(double{});
    case DType::boolean:
    case DType::uint8:
      break;
  }
  return visit(std::uint8_t{});
}

/// An element of data at any alignment, as a number that C++ can calculate with.
template <class T>
[[nodiscard]] auto element_at(const std::byte* data, std::size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  if constexpr (Summable<T>) {
    return widened(value);
  } else {
    return value;
  }
}

}  // namespace distinit::detail
