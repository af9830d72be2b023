#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.hpp"

namespace distinit::detail {

/// For messages: when CUDA was started before the plan could be applied, and how to avoid that.
struct CudaStart {
  std::string_view when;
  std::string_view remedy;
};

/// Applies a rank's GPU plan, by setting CUDA_VISIBLE_DEVICES or by making a device current. CUDA
/// reads that variable only once, as it starts, which may happen inside MPI_Init. So the
/// constructor sets a likely value early, and `apply` sets the planned one if that is still
/// possible. If start-up fails before `keep` is called, the destructor restores the inherited
/// value.
class DeviceSetter {
 public:
  /// Sets the variable at once if its value can be known without the other ranks.
  DeviceSetter(const RankFacts& facts, const Options& options);
  DeviceSetter(const DeviceSetter&) = delete;
  DeviceSetter& operator=(const DeviceSetter&) = delete;
  ~DeviceSetter();

  /// If CUDA is running already, this adjusts `plan` to the devices that CUDA sees, or reports an
  /// error.
  void apply(GpuPlan& plan, const Options& options, Findings& findings);

  void keep() { is_kept_ = true; }

 private:
  void write(const std::optional<std::string>& value);
  void apply_to_running_cuda(GpuPlan& plan, bool selects, Findings& findings);

  std::optional<std::string> inherited_;
  std::optional<std::string> current_;
  /// The explanation to give if CUDA turns out to be running.
  CudaStart cuda_start_;
  bool is_kept_ = false;
};

}  // namespace distinit::detail
