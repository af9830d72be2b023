// Applies a rank's GPU plan, by setting CUDA_VISIBLE_DEVICES or by making a device current. CUDA
// reads that variable only once, so there is a separate path for a CUDA that is running already.

#include "runtime/devices.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "facts/cuda_driver.hpp"
#include "facts/gpus.hpp"
#include "plan/gpus.hpp"
#include "plan/visible_devices.hpp"

namespace distinit::detail {
namespace {

using Uuids = std::vector<std::string>;

constexpr CudaStart by_the_program{"before dist_init() had chosen the GPUs",
                                   "Call dist_init() before anything uses CUDA"};
constexpr CudaStart for_counting{"to count the GPUs, since NVML does not work",
                                 "Set CUDA_VISIBLE_DEVICES, or fix the NVML installation"};
constexpr CudaStart inside_mpi{"inside MPI_Init",
                               "Give every rank the same GPU options and at most one rank a GPU, "
                               "or keep MPI from starting CUDA"};

/// Updates the ordinals of the plan's GPUs to CUDA's. Returns whether CUDA sees all of them.
bool find_ordinals(GpuPlan& plan, const Uuids& seen, const std::optional<std::string>& variable) {
  return std::ranges::all_of(plan.devices, [&](Gpu& gpu) {
    const auto ordinal = ordinal_of(gpu, seen, variable);
    gpu.ordinal = ordinal.value_or(gpu.ordinal);
    return ordinal.has_value();
  });
}

void make_current(const Gpu& gpu, Findings& findings) {
  if (const auto problem = make_cuda_device_current(gpu.ordinal)) {
    findings.errors.push_back(
        fmt::format("cannot use GPU {} ({}); if another process holds it in exclusive mode, choose "
                    "others with gpus",
                    gpu.uuid, *problem));
  }
}

}  // namespace

DeviceSetter::DeviceSetter(const RankFacts& facts, const Options& options)
    : inherited_(facts.gpu.inherited), current_(inherited_), cuda_start_(inside_mpi) {
  if (is_cuda_running()) {
    cuda_start_ = facts.gpu.counted_by_cuda > 0 ? for_counting : by_the_program;
    return;
  }
  if (const auto early = early_visible_devices(facts.launcher, facts.gpu, options)) write(early);
}

DeviceSetter::~DeviceSetter() {
  if (!is_kept_) write(inherited_);
}

void DeviceSetter::apply(GpuPlan& plan, const Options& options, Findings& findings) {
  const bool selects = options.gpu_visibility == GpuVisibility::select && !plan.devices.empty();
  if (is_cuda_running()) return apply_to_running_cuda(plan, selects, findings);

  write(plan.visible_devices);
  if (!selects) return;
  if (find_ordinals(plan, start_cuda(), current_))
    return make_current(plan.devices.front(), findings);
  const auto problem = cuda_start_problem();
  findings.errors.push_back(
      fmt::format("gpu_visibility=select needs CUDA, which {}; use gpu_visibility=narrow",
                  problem ? fmt::format("does not start ({})", *problem)
                          : "does not see " + plan.devices.front().uuid));
}

void DeviceSetter::apply_to_running_cuda(GpuPlan& plan, bool selects, Findings& findings) {
  const Uuids seen = start_cuda();
  const auto [when, remedy] = cuda_start_;

  if (!find_ordinals(plan, seen, current_) || (plan.hides_all && !seen.empty())) {
    findings.errors.push_back(fmt::format(
        "CUDA was started {}, so {}. {}", when,
        plan.hides_all
            ? "the GPUs can no longer be hidden from this rank"
            : fmt::format("this rank can no longer reach GPU {}", plan.devices.front().uuid),
        remedy));
    return;
  }
  const bool sees_just_the_plan =
      plan.devices.size() == seen.size() && std::ranges::is_sorted(plan.devices, {}, &Gpu::ordinal);
  if (plan.devices.empty() || (sees_just_the_plan && !selects)) return write(plan.visible_devices);

  plan.visible_devices = current_;
  make_current(plan.devices.front(), findings);
  if (selects) return;
  findings.warnings.push_back(
      fmt::format("CUDA was started {}, so the other GPUs stay visible, and this rank's is current "
                  "on this thread only. {}",
                  when, remedy));
}

void DeviceSetter::write(const std::optional<std::string>& value) {
  if (value != current_) write_variable(visible_devices_variable, value);
  current_ = value;
}

}  // namespace distinit::detail
