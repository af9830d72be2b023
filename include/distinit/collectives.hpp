#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/detail/core.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <distinit/work.hpp>
#include <functional>
#include <span>
#include <string>
#include <vector>

// Every call here is collective: all ranks of the group make it, in the same order, one thread at a
// time. Ranks whose calls differ all throw, and so do ranks that wait past `collective_timeout`.
// An `_async` form returns at once, matches the blocking form, and throws from its `Work`.
//
// `values` is a span, a vector or an array of any trivially copyable type.

namespace distinit {

/// Returns once every rank has called it.
void barrier(const Context& group, Label label = {});

inline Work barrier_async(const Group& group, Label label = {}) {
  return detail::barrier(group, label, detail::Mode::async);
}

/// Copies `root`'s values over every other rank's, which must be as many.
template <class T, std::size_t Extent>
  requires std::is_trivially_copyable_v<T>
void broadcast(const Context& group, std::span<T, Extent> values, int root = 0, Label label = {}) {
  static_assert(!std::is_const_v<T>, "broadcast writes to its values");
  detail::broadcast(group, detail::values_of(values), root, label, detail::Mode::blocking).wait();
}

/// The same for a vector or an array.
template <detail::WritableValues Range>
  requires(!std::ranges::view<std::remove_cvref_t<Range>> &&
           !std::is_convertible_v<Range, std::string&>)
void broadcast(const Context& group, Range&& values, int root = 0, Label label = {}) {
  broadcast(group, std::span(values), root, label);
}

template <detail::WritableValues Range>
Work broadcast_async(const Group& group, Range&& values, int root = 0, Label label = {}) {
  return detail::broadcast(group, detail::values_of(values), root, label, detail::Mode::async);
}

/// Replaces `text` with `root`'s, whatever their lengths.
void broadcast(const Context& group, std::string& text, int root = 0, Label label = {});

/// Sets `result` to all ranks' values, joined in rank order. Their lengths may differ.
template <detail::ValueRange Range>
void allgather(const Group& group, const Range& values, detail::VectorOf<Range>& result,
               Label label = {}) {
  detail::allgather(group, detail::values_of(values), detail::result_in(result), label,
                    detail::Mode::blocking)
      .wait();
}

/// The same into a new vector.
template <detail::ValueRange Range>
[[nodiscard]] detail::VectorOf<Range> allgather(const Group& group, const Range& values,
                                                Label label = {}) {
  detail::VectorOf<Range> result;
  allgather(group, values, result, label);
  return result;
}

template <detail::BorrowedValues Range>
Work allgather_async(const Group& group, Range&& values, detail::VectorOf<Range>& result,
                     Label label = {}) {
  return detail::allgather(group, detail::values_of(values), detail::result_in(result), label,
                           detail::Mode::async);
}

/// Sends the first `counts[0]` values to rank 0, the next `counts[1]` to rank 1, and so on. Returns
/// what the ranks sent to this one, joined in rank order. Empty `counts` make equal parts.
template <detail::ValueRange Range>
[[nodiscard]] detail::VectorOf<Range> alltoall(const Group& group, const Range& values,
                                               std::span<const std::size_t> counts = {},
                                               Label label = {}) {
  detail::VectorOf<Range> result;
  detail::alltoall(group, detail::values_of(values), counts, detail::result_in(result), label,
                   detail::Mode::blocking)
      .wait();
  return result;
}

/// `counts` are copied.
template <detail::BorrowedValues Range>
Work alltoall_async(const Group& group, Range&& values, detail::VectorOf<Range>& result,
                    std::span<const std::size_t> counts = {}, Label label = {}) {
  return detail::alltoall(group, detail::values_of(values), counts, detail::result_in(result),
                          label, detail::Mode::async);
}

/// True on all ranks at once, and from then on, after a signal of the option `stop_signals` has
/// reached any. Call it once a step; then save, and end the program.
[[nodiscard]] bool should_stop(const Group& group, Label label = {});

/// Runs `work` on the group's rank 0 while the others wait. If it throws, every rank throws an
/// `Error`.
void on_rank_zero(const Context& group, const std::function<void()>& work, Label label = {});

/// Runs `work` on every rank. If it throws anywhere, every rank throws the same `Error`.
/// `work` must make no collective call.
void on_every_rank(const Context& group, const std::function<void()>& work, Label label = {});

}  // namespace distinit
