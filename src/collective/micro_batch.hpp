#pragma once

#include <distinit/group.hpp>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

class Channel;

/// The job's rank for each of the channel's ranks.
[[nodiscard]] std::vector<int> job_ranks_of(const Channel& channel);

/// Marks the calling thread as being inside a micro-batch, for as long as the object exists.
///
/// The ranks that share a step may each run a different number of micro-batches. A collective
/// between those ranks would then hang, or would pair micro-batches differently on each layout. So
/// such a call is refused, unless every rank has exactly one micro-batch. A rank has one scope at a
/// time, and a new scope replaces the old one.
class MicroBatchScope {
 public:
  /// The ranks of `group` share the step. `refusal` says why they may not make a collective call,
  /// and what to do instead. It is empty if they may.
  MicroBatchScope(const Group& group, std::string refusal);

  struct State;

 private:
  std::shared_ptr<const State> state_;
};

/// Allows the calling thread's collectives inside a micro-batch, for as long as the object exists.
/// It is for those that move a sharded model's tensors, which every rank joins even when it is
/// idle.
class MicroBatchExemption {
 public:
  MicroBatchExemption();
  MicroBatchExemption(const MicroBatchExemption&) = delete;
  MicroBatchExemption& operator=(const MicroBatchExemption&) = delete;
  ~MicroBatchExemption();
};

/// Ends the current scope, if there is one, even though its object still exists. That happens when
/// a Python loop over micro-batches is left early.
void leave_micro_batch();

/// Refuses the collective `kind` on `channel` if the current scope does not allow it.
void check_collective_in_micro_batch(const Channel& channel, std::string_view kind);

/// The same for another library's collective between these ranks of the job. Returns whether the
/// call is inside a micro-batch and involves the ranks that share the step. Autograd's threads work
/// for the thread that is in the scope, so a call with `is_in_backward` counts as that thread's.
[[nodiscard]] bool check_collective_in_micro_batch(std::span<const int> ranks,
                                                   std::string_view kind, bool is_in_backward);

/// Whether any thread is inside a micro-batch.
[[nodiscard]] bool is_in_micro_batch();

}  // namespace distinit::detail
