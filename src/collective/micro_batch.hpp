#pragma once

#include <distinit/group.hpp>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace distinit::detail {

class Channel;

/// While it lives, the calling thread is inside a micro-batch.
///
/// The ranks that share a step's micro-batches may each run another number of them. A collective
/// between those ranks would then hang, or pair micro-batches differently on each layout. So such a
/// call is refused, unless every rank has exactly one micro-batch. A rank has one scope at a time,
/// and a new one replaces the old.
class MicroBatchScope {
 public:
  /// `sharers` share the micro-batches. `refusal` says why they may not make a collective call, and
  /// what to do instead. It is empty if they may.
  MicroBatchScope(const Group& sharers, std::string refusal);

  struct State;

 private:
  std::shared_ptr<const State> state_;
};

/// Ends the current scope, if there is one. A loop that was left early may still hold it.
void leave_micro_batch();

/// Refuses the collective `kind` on `channel` if the current scope does not allow it.
void check_collective_in_micro_batch(const Channel& channel, std::string_view kind);

/// The same for another library's collective between these ranks of the job. Returns whether the
/// call is inside a micro-batch and joins its sharers. Autograd's threads work for the thread that
/// is in the scope, so `is_in_backward` counts as being that thread.
[[nodiscard]] bool check_collective_in_micro_batch(std::span<const int> ranks,
                                                   std::string_view kind, bool is_in_backward);

/// Whether any thread is inside a micro-batch.
[[nodiscard]] bool is_in_micro_batch();

}  // namespace distinit::detail
