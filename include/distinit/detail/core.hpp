#pragma once

#include <cstddef>
#include <distinit/dtype.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/op.hpp>
#include <distinit/work.hpp>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

// The type-erased operations behind the templates and the Python package. Not part of the public
// API.

namespace distinit::detail {

class Detour;

/// A blocking operation returns a `Work` that has finished.
enum class Mode { blocking, async };

/// A caller's buffer. It is written only by the operations that work in place.
struct Values {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::uint8;
  /// The elements that stay together when the buffer is divided, such as the row of a matrix.
  std::size_t row = 1;
  /// Set if they are not in host memory.
  Detour* detour = nullptr;

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data), count * size_of(dtype)};
  }
};

/// Storage for a result whose size only the operation finds out.
struct Result {
  void* owner = nullptr;
  /// Called once, perhaps on another thread. Returns the start of the storage.
  void* (*resize)(void* owner, std::size_t bytes) = nullptr;
  /// What it holds beforehand, which must not be the operation's input.
  std::span<const std::byte> before{};
};

template <class Range>
concept ValueRange = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                     std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>;

/// Not a temporary, which would be gone before the operation has finished.
template <class Range>
concept BorrowedValues = ValueRange<Range> && std::ranges::borrowed_range<Range>;

template <class Range>
concept WritableValues =
    BorrowedValues<Range> &&
    !std::is_const_v<std::remove_reference_t<std::ranges::range_reference_t<Range>>>;

template <class Range>
using VectorOf = std::vector<std::ranges::range_value_t<Range>>;

/// A type that has no `DType` travels as rows of bytes.
template <ValueRange Range>
[[nodiscard]] Values values_of(Range&& range) {
  using T = std::ranges::range_value_t<Range>;
  void* const data = const_cast<T*>(std::ranges::data(range));
  const std::size_t count = std::ranges::size(range);
  if constexpr (Element<T>) {
    return {data, count, dtype_of<T>()};
  } else {
    return {data, count * sizeof(T), DType::uint8, sizeof(T)};
  }
}

template <class T>
[[nodiscard]] Result result_in(std::vector<T>& vector) {
  static_assert(!std::is_same_v<T, bool>, "std::vector<bool> packs its bits; use std::uint8_t");
  const auto resize = [](void* owner, std::size_t bytes) -> void* {
    auto& values = *static_cast<std::vector<T>*>(owner);
    values.resize(bytes / sizeof(T));
    return values.data();
  };
  return {&vector, resize, std::as_bytes(std::span(vector))};
}

Work barrier(const Group& group, Label label, Mode mode);
Work broadcast(const Group& group, Values values, int root, Label label, Mode mode);
Work allreduce(const Group& group, Values values, Op op, Label label, Mode mode);
Work allgather(const Group& group, Values values, Result result, Label label, Mode mode);
Work reduce_scatter_sum(const Group& group, Values values, Result result, Label label, Mode mode);
/// `counts` are in rows.
Work alltoall(const Group& group, Values values, std::span<const std::size_t> counts, Result result,
              Label label, Mode mode);
Work send(const Group& group, Values values, int peer, Label label, Mode mode);
Work receive(const Group& group, Values values, int peer, Label label, Mode mode);

}  // namespace distinit::detail
