#pragma once

#include <distinit/detail/core.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/work.hpp>

// Only the two ranks take part. One rank's sends to another pair up in order with that rank's
// receives from it, whatever else the group does. If the two differ in type, count or name, both
// throw. `peer` is a rank of the group.
//
// A send waits for its receive, at any size. Two ranks that send to each other use `send_async`.

namespace distinit {

template <detail::ValueRange Range>
void send(const Group& group, const Range& values, int peer, Label label = {}) {
  detail::send(group, detail::values_of(values), peer, label, detail::Mode::blocking).wait();
}

template <detail::BorrowedValues Range>
Work send_async(const Group& group, Range&& values, int peer, Label label = {}) {
  return detail::send(group, detail::values_of(values), peer, label, detail::Mode::async);
}

/// Fills `values`, which must be as many as were sent.
template <detail::WritableValues Range>
void receive(const Group& group, Range&& values, int peer, Label label = {}) {
  detail::receive(group, detail::values_of(values), peer, label, detail::Mode::blocking).wait();
}

template <detail::WritableValues Range>
Work receive_async(const Group& group, Range&& values, int peer, Label label = {}) {
  return detail::receive(group, detail::values_of(values), peer, label, detail::Mode::async);
}

}  // namespace distinit
