#pragma once

#include <distinit/detail/core.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <distinit/work.hpp>

// These calls involve only two ranks, and `peer` is the other one's rank in the group. The sends
// from one rank to another match the receives in order, independently of the group's collectives.
// If a send and its receive differ in type, count or name, both ranks throw.
//
// A send waits for its receive, at any size. So two ranks that send to each other use `send_async`.

namespace distinit {

template <detail::ValueRange Range>
void send(const Group& group, const Range& values, int peer, Label label = {}) {
  detail::send(group, detail::values_of(values), peer, label, detail::Mode::blocking).wait();
}

template <detail::BorrowedValues Range>
Work send_async(const Group& group, Range&& values, int peer, Label label = {}) {
  return detail::send(group, detail::values_of(values), peer, label, detail::Mode::async);
}

/// Fills `values`, which must have as many elements as were sent.
template <detail::WritableValues Range>
void receive(const Group& group, Range&& values, int peer, Label label = {}) {
  detail::receive(group, detail::values_of(values), peer, label, detail::Mode::blocking).wait();
}

template <detail::WritableValues Range>
Work receive_async(const Group& group, Range&& values, int peer, Label label = {}) {
  return detail::receive(group, detail::values_of(values), peer, label, detail::Mode::async);
}

}  // namespace distinit
