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

// Every call here is collective: all ranks of the group make it, in the same order, from one thread
// at a time. If the ranks' calls differ, all of them throw. A rank also throws when it has waited
// longer than `collective_timeout`. An `_async` form returns at once, and its `Work` throws any
// error. One rank's `_async` call matches another rank's blocking call.
//
// `values` is a span, a vector or an array of any trivially copyable type.

namespace distinit {

/// Returns once every rank has called it.
void barrier(const Group& group, Label label = {});

inline Work barrier_async(const Group& group, Label label = {}) {
  return detail::barrier(group, label, detail::Mode::async);
}

/// Copies `root`'s values to every other rank. All ranks must pass the same number of values.
template <detail::WritableValues Range>
  requires(!std::is_convertible_v<Range, std::string&>)
void broadcast(const Group& group, Range&& values, int root = 0, Label label = {}) {
  detail::broadcast(group, detail::values_of(values), root, label, detail::Mode::blocking).wait();
}

template <detail::WritableValues Range>
Work broadcast_async(const Group& group, Range&& values, int root = 0, Label label = {}) {
  return detail::broadcast(group, detail::values_of(values), root, label, detail::Mode::async);
}

/// Replaces `text` with `root`'s, whatever their lengths.
void broadcast(const Group& group, std::string& text, int root = 0, Label label = {});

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

/// Starts `alltoall`. It copies `counts`, so they need not outlive the call.
template <detail::BorrowedValues Range>
Work alltoall_async(const Group& group, Range&& values, detail::VectorOf<Range>& result,
                    std::span<const std::size_t> counts = {}, Label label = {}) {
  return detail::alltoall(group, detail::values_of(values), counts, detail::result_in(result),
                          label, detail::Mode::async);
}

/// Whether a signal of the option `stop_signals` has reached any rank. It becomes true on all ranks
/// in the same call, and stays true. Call it once in each step; when it is true, save and end the
/// program.
[[nodiscard]] bool should_stop(const Group& group, Label label = {});

/// Runs `work` on the group's rank 0 while the others wait. If it throws, every rank throws an
/// `Error`.
void on_rank_zero(const Group& group, const std::function<void()>& work, Label label = {});

/// Runs `work` on every rank. If it throws anywhere, every rank throws the same `Error`.
/// `work` must make no collective call.
void on_every_rank(const Group& group, const std::function<void()>& work, Label label = {});

}  // namespace distinit
