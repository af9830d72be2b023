#pragma once

#include <distinit/dtype.hpp>
#include <string_view>

#include "support/fail.hpp"

namespace distinit::detail {

/// Whether `dtype` is one of the four floating-point types, as `Summable` says of a C++ type.
[[nodiscard]] constexpr bool is_summable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

[[noreturn]] inline void refuse_to_sum(std::string_view type) {
  fail_input("cannot sum {}; use float16, bfloat16, float32 or float64", type);
}

/// Calls `action` with a value of the C++ type for `dtype`, so that a generic lambda can learn the
/// type. Throws unless that is one of the four floating-point types.
auto with_summable(DType dtype, const auto& action) {
  if (dtype == DType::float16) return action(Float16{});
  if (dtype == DType::bfloat16) return action(BFloat16{});
  if (dtype == DType::float64) return action(double{});
  if (dtype != DType::float32) refuse_to_sum(name_of(dtype));
  return action(float{});
}

}  // namespace distinit::detail
