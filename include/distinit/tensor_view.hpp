#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/abi.hpp>
#include <distinit/dtype.hpp>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace distinit {

/// A contiguous range of elements that have a `DType`: a span, a vector or an array.
template <class Range>
concept ElementRange = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                       Element<std::ranges::range_value_t<Range>>;

/// A view of a dense tensor in host memory. The view does not own the memory.
struct DISTINIT_STRING_ABI DISTINIT_VECTOR_ABI TensorView {
  std::string name{};
  DType dtype = DType::uint8;
  /// Empty for a scalar.
  std::vector<std::int64_t> shape{};
  /// The elements in row-major order, at any alignment.
  std::span<const std::byte> data{};
};

/// Views `values` as a tensor of this shape.
template <ElementRange Range>
[[nodiscard]] TensorView view_of(std::string name, const Range& values,
                                 std::vector<std::int64_t> shape) {
  TensorView view{.name = std::move(name), .shape = std::move(shape)};
  view.dtype = dtype_of<std::ranges::range_value_t<Range>>();
  view.data = std::as_bytes(std::span(values));
  return view;
}

/// Views `values` as a tensor of one dimension.
template <ElementRange Range>
[[nodiscard]] TensorView view_of(std::string name, const Range& values) {
  return view_of(std::move(name), values, {std::ranges::ssize(values)});
}

}  // namespace distinit
