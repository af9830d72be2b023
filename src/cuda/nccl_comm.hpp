#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <distinit/context.hpp>
#include <functional>
#include <string_view>
#include <vector>

#include "support/hidden.hpp"

namespace distinit::detail::cuda {

enum class Scope { world, host };

/// An NCCL communicator. It is non-blocking, so that every wait for it has a deadline.
class NcclComm {
 public:
  NcclComm(const Context& dist, std::vector<int> members);

  [[nodiscard]] const Context& context() const noexcept { return dist_; }
  [[nodiscard]] ncclComm_t handle() const noexcept { return handle_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] const std::vector<int>& members() const noexcept { return members_; }

  /// Runs work that other ranks may be waiting for. If it fails they are told, and this rank's
  /// communicators are aborted, since NCCL's kernels would else hold the GPU for ever.
  void guarded(const std::function<void()>& work);

  // For `guarded` work:

  DISTINIT_HIDDEN void start(const ncclUniqueId& id);
  /// Takes an NCCL call's result, and waits until its work is on the stream.
  DISTINIT_HIDDEN void wait_queued(ncclResult_t result, std::string_view action);
  DISTINIT_HIDDEN void wait_done(cudaStream_t stream);
  void end();

  void abort() noexcept;

 private:
  [[nodiscard]] bool is_ready(std::string_view action) const;

  Context dist_;
  std::vector<int> members_;
  int rank_ = -1;
  ncclComm_t handle_ = nullptr;
};

/// Collective until it has once succeeded.
[[nodiscard]] NcclComm& nccl_comm_of(const Context& dist, Scope scope);

}  // namespace distinit::detail::cuda
