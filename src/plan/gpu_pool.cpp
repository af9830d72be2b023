// Applies the option `gpus` to the GPUs that one rank can see. The result is the rank's pool, from
// which plan/gpus.cpp assigns its GPUs.

#include "plan/gpu_pool.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr std::string_view identity_remedy =
    "distinit cannot tell which cards these are: fix the NVML installation or, if the cards are of "
    "different kinds, set CUDA_DEVICE_ORDER=PCI_BUS_ID";

bool is_prohibited(const VisibleGpu& gpu) {
  return gpu.device.compute_mode == ComputeMode::prohibited;
}

std::string what_is_visible(const GpuPool& visible, const GpuFacts& facts) {
  return fmt::format("this process sees {} (CUDA_VISIBLE_DEVICES is {})",
                     counted(visible.size(), "GPU"),
                     facts.inherited ? in_quotes(*facts.inherited) : "unset");
}

GpuPool listed_gpus(const GpuPool& visible, const GpuFacts& facts, const GpuRequest& request,
                    Findings& findings) {
  GpuPool pool;
  for (const std::string& entry : request.entries) {
    const auto index = parse_number<int>(entry);
    const auto matches = [&](const VisibleGpu& gpu) {
      return index ? gpu.ordinal == *index : gpu.device.uuid.starts_with(entry);
    };
    const auto found = std::ranges::find_if(visible, matches);

    std::string problem;
    if (found == visible.end()) {
      const bool all_known = std::ranges::all_of(visible, &VisibleGpu::is_known);
      problem = fmt::format(
          "but {}; {}", what_is_visible(visible, facts),
          index || all_known ? "name those, counting from 0, or use gpus=auto" : identity_remedy);
    } else if (std::ranges::count_if(visible, matches) > 1) {
      problem = "which is a prefix of several UUIDs; give a longer prefix";
    } else if (std::ranges::any_of(pool, matches)) {
      problem = "which it has named already; name each GPU once";
    } else if (is_prohibited(*found)) {
      problem = "whose compute mode is 'prohibited'; choose another";
    } else {
      pool.push_back(*found);
      continue;
    }
    findings.errors.push_back(fmt::format("gpus asks for GPU {}, {}", entry, problem));
    return {};
  }
  return pool;
}

/// For gpus=free, sorts the pool by free memory. For gpus=free:SHARE, removes the GPUs that are too
/// full.
void keep_by_memory(GpuPool& pool, const GpuRequest& request, const MemoryReading& reading,
                    Findings& findings) {
  if (!std::ranges::all_of(pool, &VisibleGpu::is_known)) {
    findings.errors.push_back(fmt::format("gpus={} needs each GPU's free memory, but {}",
                                          to_text(request), identity_remedy));
    pool.clear();
    return;
  }
  for (const VisibleGpu& gpu : pool) {
    const bool has_no_choice = request.kind == GpuRequest::Kind::emptiest && pool.size() == 1;
    if (gpu.device.memory_problem.empty() || has_no_choice) continue;
    findings.warnings.push_back(
        fmt::format("gpus={} treats {} as full, since NVML does not report its memory ({}); use "
                    "gpus=auto, or name the GPUs",
                    to_text(request), gpu.device.uuid, gpu.device.memory_problem));
  }
  const auto free_bytes = [&](const VisibleGpu& gpu) {
    return reading.free_bytes.at(gpu.device.uuid);
  };
  if (request.kind == GpuRequest::Kind::emptiest) {
    std::ranges::sort(pool, std::greater(), [&](const VisibleGpu& gpu) {
      return std::pair(free_bytes(gpu), hash_of(gpu.device.uuid, reading.tie_breaker));
    });
  } else {
    std::erase_if(pool, [&](const VisibleGpu& gpu) {
      return static_cast<double>(free_bytes(gpu)) <=
             request.free_share * static_cast<double>(gpu.device.total_bytes);
    });
  }
}

/// Whether an unusable card could be missing from `visible`. That is not so if CUDA_VISIBLE_DEVICES
/// hides all GPUs, or lists UUIDs that were all found.
bool may_miss_a_card(const GpuFacts& facts, const GpuPool& visible) {
  if (!facts.inherited) return true;
  const auto entries = split(*facts.inherited, ',');
  if (parse_number<unsigned>(trimmed(entries.front()))) return true;
  const bool has_uuids = entries.front().starts_with("GPU-") || is_mig_device(entries.front());
  return has_uuids && visible.size() < entries.size();
}

/// Without these warnings, such GPUs would silently be missing from the pool.
void warn_of_unusable_gpus(const GpuFacts& facts, const GpuPool& visible, Findings& findings) {
  if (!may_miss_a_card(facts, visible)) return;
  if (!facts.unreadable.empty()) {
    findings.warnings.push_back(
        fmt::format("NVML cannot open {}; check it with nvidia-smi, and until it works, list the "
                    "UUIDs of the others in CUDA_VISIBLE_DEVICES",
                    fmt::join(facts.unreadable, " and ")));
  }
  for (const GpuDevice& gpu : facts.devices) {
    if (!visible.empty() || !gpu.is_partitioned || !gpu.slices.empty()) continue;
    findings.warnings.push_back(fmt::format(
        "{} is in MIG mode, but NVML lists no MIG device on it{}{}; create one with nvidia-smi "
        "mig, or set gpus=none",
        gpu.uuid, gpu.faults.empty() ? "" : " after ", fmt::join(gpu.faults, " and ")));
  }
}

}  // namespace

GpuPool gpu_pool(const GpuFacts& facts, const GpuRequest& request, const MemoryReading& reading,
                 Findings& findings) {
  using enum GpuRequest::Kind;
  if (request.kind == none) return {};
  if (!facts.nvml_problem.empty()) {
    findings.warnings.push_back(fmt::format(
        "NVML does not work ({}), so GPUs are assigned by their entries in CUDA_VISIBLE_DEVICES, "
        "unchecked. In a container, add 'utility' to NVIDIA_DRIVER_CAPABILITIES",
        facts.nvml_problem));
  }
  GpuPool pool = visible_gpus(facts);
  warn_of_unusable_gpus(facts, pool, findings);
  if (request.kind == listed) pool = listed_gpus(pool, facts, request, findings);
  for (const std::string& uuid : request.excluded)
    std::erase_if(pool, [&](const VisibleGpu& gpu) { return gpu.device.uuid.starts_with(uuid); });
  if (request.kind == listed) return pool;

  if (const std::size_t prohibited = std::erase_if(pool, is_prohibited)) {
    findings.warnings.push_back(fmt::format(
        "leaving out {} in compute mode 'prohibited'; enable it with nvidia-smi -c DEFAULT",
        counted(prohibited, "GPU")));
  }
  if (request.kind != automatic) keep_by_memory(pool, request, reading, findings);
  return pool;
}

}  // namespace distinit::detail
