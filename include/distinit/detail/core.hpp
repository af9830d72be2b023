#pragma once

#include <cstddef>
#include <distinit/dtype.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/op.hpp>
#include <distinit/work.hpp>
#include <iterator>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

// The type-erased operations behind the templates and the Python package. Not part of the public
// API.

namespace distinit::detail {

class DeviceDispatch;

/// Whether an operation blocks. A blocking operation returns a `Work` that has already finished.
enum class Mode { blocking, async };

/// A caller's buffer, without its C++ type. Only operations that work in place write to it.
struct Values {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::uint8;
  /// The elements that stay together when the buffer is divided, such as the row of a matrix.
  std::size_t row = 1;
  /// Null for host memory. For device memory, this object runs the operation.
  DeviceDispatch* dispatch = nullptr;

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data), count * size_of(dtype)};
  }
};

/// Storage for a result whose size becomes known only during the operation.
struct Result {
  void* owner = nullptr;
  /// The operation calls this once, perhaps on another thread. It returns the start of the storage.
  void* (*resize)(void* owner, std::size_t bytes) = nullptr;
  /// The memory that `owner` has before the operation. The operation's input must not lie in it.
  std::span<const std::byte> before{};
};

template <class Range>
concept ValueRange = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                     std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>;

/// A range that is not a temporary container, which would be destroyed before the operation ends.
template <class Range>
concept BorrowedValues = ValueRange<Range> && std::ranges::borrowed_range<Range>;

template <class Range>
concept WritableValues =
    BorrowedValues<Range> &&
    !std::is_const_v<std::remove_reference_t<std::ranges::range_reference_t<Range>>>;

template <class Range>
using VectorOf = std::vector<std::ranges::range_value_t<Range>>;

/// Describes a range as `Values`. If its type has no `DType`, each element becomes a row of bytes.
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

/// The argument of `allreduce_sum`. A template's parameter could not take `{pointer, count}`.
struct Summands : Values {
  template <WritableValues Range>
    requires Summable<std::ranges::range_value_t<Range>>
  Summands(Range&& range) : Values(values_of(range)) {}  // NOLINT: callers pass the range itself.

  Summands(std::contiguous_iterator auto first, auto count_or_end)
      : Summands(std::span(first, count_or_end)) {}
};

/// Makes an operation resize `vector`, and write its result there.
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
