#pragma once

#include <cstddef>
#include <distinit/dtype.hpp>

namespace distinit::detail {

/// The type and size of one parameter's gradient.
struct GradientForm {
  DType dtype = DType::float32;
  std::size_t elements = 0;

  friend bool operator==(const GradientForm&, const GradientForm&) = default;
};

}  // namespace distinit::detail
