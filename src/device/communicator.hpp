#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "collective/job.hpp"
#include "device/gpu.hpp"
#include "device/inventory.hpp"
#include "support/helper_thread.hpp"

// Starts and ends NCCL's communicators. distinit uses a communicator only under the job's lock, so
// none of its threads is using one during an abort.

namespace distinit::detail::device {

/// A non-blocking NCCL communicator. A call of NCCL may return before it has been queued, so make
/// it with `issue` and then await `queued`. The job owns the communicator until it ends or fails.
struct Communicator {
  /// Runs `call` on the thread that this communicator needs.
  void issue(const std::function<void()>& call) const;
  /// `action` names the call in an error, and must outlive the wait.
  [[nodiscard]] auto queued(std::string_view action) const {
    return until([this, action] { return is_ready(action); });
  }
  [[nodiscard]] bool is_ready(std::string_view action) const {
    return handle == nullptr || nccl().is_ready(handle, action);
  }

  Job* job;
  /// The job's rank number of each NCCL rank.
  std::vector<int> members;
  /// This process's NCCL rank, or -1 if it is not a member.
  int rank = -1;
  /// The same on all members, and unique in the job.
  std::uint64_t key = 0;
  NcclHandle handle = nullptr;
  /// Set for old versions of NCCL, where a thread can have only one call in progress.
  ProxyThread* issuer = nullptr;
};

/// The ranks that set up NCCL together: the members of a `Group`, or the sender and the receiver of
/// a point-to-point message. It gives both cases one way to exchange text over MPI.
struct NcclGroup {
  /// Sets `all` to every rank's `own` text, end to end. If any rank has a failure, all throw.
  using Allgather = std::function<Task(std::string own, Failure failure, std::string& all)>;

  Job* job;
  HostMap host_map;
  int rank;
  Allgather allgather;
};

/// The result refers to the arguments.
[[nodiscard]] NcclGroup nccl_group_of(Job& job, Channel& channel);
[[nodiscard]] NcclGroup nccl_group_of(Job& job, Queue& messages, bool is_sending);

/// Collective. Gives all ranks the same inventory of the group's GPUs.
Task collect_inventory(const NcclGroup& group, GpuInventory& inventory);

/// Collective for the whole group. Each rank passes the `members` of its communicator, which may
/// differ between hosts. A rank that is not among them gets a communicator without a handle.
/// `most_channels` is that of `Nccl::start`.
Task start_communicator(const NcclGroup& group, std::vector<int> members, int most_channels,
                        Communicator*& started);

/// Makes a stream that is drained at a fault, before the program sees the error and frees the
/// buffers that the stream uses.
[[nodiscard]] Stream make_watched_stream(const OwnGpu& gpu);

/// Runs `task` with `gpu` current, unless that is null. If CUDA or NCCL fails, all ranks are told
/// and the communicators are aborted, since their kernels would otherwise never end.
Task guarded(Job& job, const OwnGpu* gpu, Task task);

/// Runs a blocking collective as `Channel::start` does, with its task `guarded`.
void run_blocking(const Group& group, const Call& call, const OwnGpu* gpu, const auto& make_task) {
  Channel::start(group, call, Mode::blocking, [&](Channel& channel, const Call& kept) {
    return guarded(group.job(), gpu, make_task(channel, kept));
  }).wait();
}

}  // namespace distinit::detail::device
