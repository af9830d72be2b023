// Describes what decides a rank's bits besides the program: its thread count, CPU, GPU and handling
// of subnormals. The ranks compare the description at each step, and checkpoints record it.

#include "step/hardware.hpp"

#include <fmt/format.h>

#include <limits>

#include "collective/job.hpp"
#include "facts/cuda_driver.hpp"
#include "facts/processor.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

bool are_subnormals_flushed() {
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  return smallest + smallest == 0;
}

/// Libraries split a reduction by the number of SMs, and that differs among MIG devices of one GPU.
std::string gpu_kind(const Gpu& gpu) {
  const std::optional<int> count = cuda_multiprocessor_count(gpu.ordinal);
  return fmt::format("GPU {}{}", in_quotes(gpu.name),
                     count ? fmt::format(" with {} SMs", *count) : "");
}

}  // namespace

std::string RankHardware::describe() const {
  return fmt::format("{}; {}; {}{}", counted(intra_op_threads, "intra-op thread"), cpu, gpu,
                     flushes_subnormals ? "; subnormals flushed to zero" : "");
}

std::optional<RankHardware> hardware_of(const Group& group, int intra_op_threads,
                                        bool has_tensors_on_gpu) {
  const Job& job = group.job();
  if (!*job.options.deterministic && !*job.options.portable) return std::nullopt;
  static const std::string cpu = cpu_kind();
  const std::vector<Gpu>& gpus = job.plan.gpu.devices;
  return RankHardware{
      .intra_op_threads = intra_op_threads,
      .cpu = *job.options.portable ? "portable CPU kernels" : cpu,
      .gpu = has_tensors_on_gpu && !gpus.empty() ? gpu_kind(gpus.front()) : "no GPU",
      .flushes_subnormals = are_subnormals_flushed()};
}

}  // namespace distinit::detail
