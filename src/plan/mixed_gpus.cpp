// Warns when a host's GPUs are of different kinds, since the ranks may then differ in speed and
// bits.

#include "plan/mixed_gpus.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace distinit::detail {
namespace {

/// The margin is an eighth, since two cards of one model differ by a sixteenth if only one has ECC
/// on.
bool is_much_smaller(const GpuDevice& gpu, const GpuDevice& other) {
  return gpu.total_bytes > 0 && gpu.total_bytes < other.total_bytes - other.total_bytes / 8;
}

bool are_alike(const GpuDevice& gpu, const GpuDevice& other) {
  const bool models_differ = !gpu.name.empty() && !other.name.empty() && gpu.name != other.name;
  return !models_differ && !is_much_smaller(gpu, other) && !is_much_smaller(other, gpu);
}

std::string model_and_size(const GpuDevice& gpu) {
  const std::string model = gpu.name.empty() ? "a GPU" : gpu.name;
  return gpu.total_bytes == 0 ? model
                              : fmt::format("{} with {} MiB", model, gpu.total_bytes >> 20U);
}

std::string remedy_for(const GpuDevice& wanted, const GpuPool& pool) {
  std::vector<int> ordinals;
  for (const VisibleGpu& gpu : pool) {
    if (gpu.is_known && are_alike(gpu.device, wanted)) ordinals.push_back(gpu.ordinal);
  }
  std::ranges::sort(ordinals);
  if (ordinals.empty()) return "Ask the scheduler for GPUs of one kind, or name this one with gpus";
  return fmt::format("Name the GPUs to use, as in gpus={}", fmt::join(ordinals, ","));
}

/// For GPUs that are known only by their index in CUDA_VISIBLE_DEVICES. They must be of several
/// models if the job uses more of them than the host has of any one model.
std::optional<std::string> unidentified_mix_warning(const GpuPool& assigned,
                                                    const GpuFacts& facts) {
  std::set<std::string> entries;
  for (const VisibleGpu& gpu : assigned) {
    if (!gpu.is_known && !is_mig_device(gpu.device.uuid)) entries.insert(gpu.device.uuid);
  }
  std::map<std::string, std::size_t> cards_by_model;
  for (const GpuDevice& gpu : facts.devices) ++cards_by_model[gpu.name];
  std::vector<std::string> models;
  for (const auto& [model, cards] : cards_by_model) {
    if (cards >= entries.size()) return std::nullopt;
    models.push_back(fmt::format("{} of {}", cards, model));
  }
  if (models.size() < 2) return std::nullopt;
  return fmt::format(
      "the {} GPUs in use cannot all be of one kind, since this host has {}, so speed and bits may "
      "differ between ranks. Name the GPUs to use with gpus",
      entries.size(), fmt::join(models, " and "));
}

}  // namespace

std::optional<std::string> mixed_gpus_warning(std::span<const VisibleGpu> own, const GpuPool& pool,
                                              const GpuPool& assigned, const GpuFacts& facts) {
  for (const VisibleGpu& gpu : own) {
    if (!gpu.is_known) return unidentified_mix_warning(assigned, facts);
    const GpuDevice* largest = nullptr;
    for (const GpuPool* others : {&pool, &assigned}) {
      for (const VisibleGpu& each : *others) {
        const GpuDevice& other = each.device;
        if (are_alike(other, gpu.device) || is_much_smaller(other, gpu.device)) continue;
        if (largest == nullptr || other.total_bytes > largest->total_bytes) largest = &other;
      }
    }
    if (largest == nullptr) continue;
    return fmt::format(
        "this host's GPUs are of different kinds, so speed and bits may differ: this rank gets {}, "
        "while another is {}. {}",
        model_and_size(gpu.device), model_and_size(*largest), remedy_for(*largest, pool));
  }
  return std::nullopt;
}

}  // namespace distinit::detail
