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

// How NCCL starts and ends. The job's lock covers all of our calls of it, so no thread of ours is
// in NCCL during an abort.

namespace distinit::detail::device {

/// An NCCL communicator. It lasts until the job ends or fails.
struct Communicator {
  /// Makes a call of NCCL that may stay in progress.
  void issue(const std::function<void()>& call) const;
  /// To be awaited after each call. `action` must last as long.
  [[nodiscard]] auto queued(std::string_view action) const {
    return until([this, action] { return is_ready(action); });
  }
  [[nodiscard]] bool is_ready(std::string_view action) const {
    return handle == nullptr || nccl().is_ready(handle, action);
  }

  Job* job;
  /// The job's rank for each of NCCL's.
  std::vector<int> members;
  /// NCCL's, or -1 on a rank that is no member.
  int rank = -1;
  /// The same on all members, and unique in the job.
  std::uint64_t key = 0;
  NcclHandle handle = nullptr;
  /// Set if each communicator needs a thread of its own.
  ProxyThread* issuer = nullptr;
};

/// Ranks that start something together: a group, or the two ends of a message.
struct Party {
  /// Sets `all` to everybody's `own`, end to end. If any has a failure, all throw.
  using Meeting = std::function<Task(std::string own, Failure failure, std::string& all)>;

  Job* job;
  HostMap host_map;
  int rank;
  Meeting meet;
};

/// These last as long as their arguments do.
[[nodiscard]] Party party_of(Job& job, Channel& channel);
[[nodiscard]] Party party_of(Job& job, Queue& messages, bool is_sending);

/// Gives the whole party the same inventory.
Task survey(const Party& party, GpuInventory& inventory);

/// For the whole party, whose ranks pass the `members` that they join, or that leave them out.
Task start_communicator(const Party& party, std::vector<int> members, Communicator*& started);

/// A stream whose work must have ended before the program hears of a fault, and frees its buffers.
[[nodiscard]] Stream make_watched_stream(const OwnGpu& gpu);

/// Runs `task` with `gpu` current, unless that is null. If CUDA or NCCL fails, all ranks are told
/// and the communicators are aborted, since their kernels would else hold the GPU for ever.
Task guarded(Job& job, const OwnGpu* gpu, Task task);

}  // namespace distinit::detail::device
