#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.hpp"

namespace distinit::detail {

/// When CUDA was started ahead of the plan, and how to avoid that.
struct CudaStart {
  std::string_view when;
  std::string_view remedy;
};

/// Gives the process its GPUs. Unless told to `keep` them, it puts CUDA_VISIBLE_DEVICES back.
class DeviceSetter {
 public:
  /// Narrows the variable at once where the answer is plain, ahead of MPI_Init.
  DeviceSetter(const RankFacts& facts, const Options& options);
  DeviceSetter(const DeviceSetter&) = delete;
  DeviceSetter& operator=(const DeviceSetter&) = delete;
  ~DeviceSetter();

  /// Has the last word, and corrects `plan` to what CUDA allows by now.
  void apply(GpuPlan& plan, const Options& options, Findings& findings);

  void keep() { is_kept_ = true; }

 private:
  void write(const std::optional<std::string>& value);
  void apply_to_running_cuda(GpuPlan& plan, bool selects, Findings& findings);

  std::optional<std::string> inherited_;
  std::optional<std::string> current_;
  /// Holds if CUDA turns out to be running.
  CudaStart cuda_start_;
  bool is_kept_ = false;
};

}  // namespace distinit::detail
