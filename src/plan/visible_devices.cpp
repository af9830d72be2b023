// Predicts which GPUs CUDA would show under a value of CUDA_VISIBLE_DEVICES, without starting CUDA.
// It follows the driver's parsing of that variable, including its quirks.

#include "plan/visible_devices.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "options/values.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Entries = std::vector<std::string_view>;

VisibleGpu unknown_gpu(std::string_view entry) {
  return {.device = {.uuid = std::string(entry)}, .is_known = false};
}

/// Parses an index as CUDA does, ignoring surrounding blanks and whatever follows the digits.
std::optional<int> leading_index(std::string_view entry) {
  entry = trimmed(entry);
  if (entry.starts_with('+')) entry.remove_prefix(1);
  const std::string_view digits = entry.substr(0, entry.find_first_not_of("0123456789"));
  if (digits.empty()) return std::nullopt;
  return parse_number<int>(digits).value_or(std::numeric_limits<int>::max());
}

std::vector<VisibleGpu> by_index(const Entries& entries, const GpuFacts& facts) {
  std::vector<int> indices;
  std::set<int> seen;
  for (const std::string_view entry : entries) {
    const auto index = leading_index(entry);
    if (!index) break;
    if (!seen.insert(*index).second) return {};
    indices.push_back(*index);
  }

  const bool has_nvml = facts.nvml_problem.empty();
  const auto cards = std::ssize(facts.devices) + std::ssize(facts.unreadable);
  std::vector<VisibleGpu> visible;
  for (const int index : indices) {
    if (index >= (has_nvml ? cards : max_gpus)) break;
    if (!has_nvml || !cuda_order_matches_nvml(facts)) {
      visible.push_back(unknown_gpu(std::to_string(index)));
    } else if (const GpuDevice& gpu = facts.devices[index]; !gpu.is_partitioned) {
      visible.push_back({gpu});
    } else if (!gpu.slices.empty()) {
      visible.push_back({gpu.slices.front()});
    }
  }
  return visible;
}

std::vector<GpuDevice> devices_starting_with(std::string_view prefix, const GpuFacts& facts) {
  std::vector<GpuDevice> found;
  for (const GpuDevice& gpu : facts.devices) {
    if (gpu.uuid.starts_with(prefix)) found.push_back(gpu);
    std::ranges::copy_if(gpu.slices, std::back_inserter(found),
                         [&](const GpuDevice& slice) { return slice.uuid.starts_with(prefix); });
  }
  return found;
}

std::vector<VisibleGpu> by_uuid(const Entries& entries, std::string_view kind,
                                const GpuFacts& facts) {
  std::vector<VisibleGpu> visible;
  std::set<std::string> seen;
  for (const std::string_view entry : entries) {
    if (!entry.starts_with(kind) || visible.size() == max_gpus) break;
    const std::vector<GpuDevice> found = devices_starting_with(entry, facts);
    // NVML does not list a MIG device under its old style of name, and hides it from some users.
    const bool may_exist = found.empty() && (kind == "MIG-" || !facts.nvml_problem.empty());
    if (found.size() != 1 && !may_exist) break;
    visible.push_back(may_exist ? unknown_gpu(entry) : VisibleGpu{found.front()});
    if (!seen.insert(visible.back().device.uuid).second) return {};
  }
  return visible;
}

std::vector<VisibleGpu> all_devices(const GpuFacts& facts) {
  std::vector<VisibleGpu> visible;
  for (const GpuDevice& gpu : facts.devices) {
    if (!gpu.is_partitioned) visible.push_back({gpu});
    for (const GpuDevice& slice : gpu.slices) visible.push_back({slice});
  }
  for (int index = 0; index < std::min(facts.counted_by_cuda, max_gpus); ++index) {
    visible.push_back(unknown_gpu(std::to_string(index)));
  }
  return visible;
}

}  // namespace

std::vector<VisibleGpu> visible_gpus(const GpuFacts& facts) {
  if (facts.devices.empty() && facts.nvml_problem.empty()) return {};

  std::vector<VisibleGpu> visible;
  if (!facts.inherited) {
    visible = all_devices(facts);
  } else {
    // The first entry decides whether all entries are UUIDs or indices.
    const Entries entries = split(*facts.inherited, ',');
    const std::string_view kind = entries.front().substr(0, 4);
    visible =
        kind == "GPU-" || kind == "MIG-" ? by_uuid(entries, kind, facts) : by_index(entries, facts);
  }
  for (int ordinal = 0; VisibleGpu& gpu : visible) gpu.ordinal = ordinal++;
  return visible;
}

bool cuda_order_matches_nvml(const GpuFacts& facts) {
  if (!facts.unreadable.empty()) return false;
  return facts.counts_in_pci_order || std::ranges::all_of(facts.devices, [&](const GpuDevice& gpu) {
           return gpu.name == facts.devices.front().name;
         });
}

std::optional<int> ordinal_of(const Gpu& gpu, const std::vector<std::string>& seen,
                              const std::optional<std::string>& variable) {
  std::ptrdiff_t index = std::ssize(seen);
  const auto entry_index = parse_number<int>(gpu.uuid);
  if (!entry_index) {
    index =
        std::ranges::find_if(
            seen, [&](const std::string& uuid) { return uuid.starts_with(gpu.uuid.substr(4)); }) -
        seen.begin();
  } else if (!variable) {
    index = *entry_index;
  }
  if (variable && gpu.pci_bus_id.empty() && index == std::ssize(seen)) {
    const auto entries = split(*variable, ',');
    const auto entry = std::ranges::find(entries, gpu.uuid, trimmed);
    if (entry != entries.end()) index = entry - entries.begin();
  }
  return index < std::ssize(seen) ? std::optional(static_cast<int>(index)) : std::nullopt;
}

}  // namespace distinit::detail
