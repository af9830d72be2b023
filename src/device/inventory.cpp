#include "device/inventory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "plan/visible_devices.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

/// Ranks that differ in one of these pick different algorithms or transports, and hang.
constexpr std::array compared_variables{
    "NCCL_ALGO",          "NCCL_PROTO",         "NCCL_BUFFSIZE",       "NCCL_NTHREADS",
    "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS",       "NCCL_MAX_CTAS",
    "NCCL_P2P_DISABLE",   "NCCL_P2P_LEVEL",     "NCCL_SHM_DISABLE",    "NCCL_IB_DISABLE",
    "NCCL_NET",           "NCCL_NVLS_ENABLE",   "NCCL_COLLNET_ENABLE", "NCCL_CUMEM_ENABLE"};

bool is_mig(const GpuReport& report) { return is_mig_device(report.uuid); }

/// NCCL identifies a GPU by its host and bus id, so two MIG slices of one GPU count as shared.
std::string find_shared_gpus(std::span<const GpuReport> by_rank, const std::vector<int>& members,
                             const HostMap& host_map) {
  std::map<std::tuple<int, std::string_view, std::string_view>, std::vector<int>> users;
  for (const int rank : members) {
    const GpuReport& report = by_rank[rank];
    // The UUID also finds one GPU in two containers, which MPI takes for two hosts.
    const bool by_bus = is_mig(report);
    users[{by_bus ? host_map.host_of[rank] : -1, by_bus ? report.pci_bus_id : report.uuid,
           report.host_id}]
        .push_back(rank);
  }
  std::vector<std::vector<int>> sharing_ranks;
  for (auto& [gpu, ranks] : users) {
    if (ranks.size() > 1) sharing_ranks.push_back(std::move(ranks));
  }
  if (sharing_ranks.empty()) return "";

  const std::vector<int>& first = *std::ranges::min_element(sharing_ranks);
  const GpuReport& gpu = by_rank[first.front()];
  return fmt::format("{} share {}{}", host_map.describe(first),
                     is_mig(gpu) ? "MIG slices of the GPU at " + gpu.pci_bus_id : gpu.uuid,
                     sharing_ranks.size() > 1
                         ? ", and other ranks " + counted(sharing_ranks.size() - 1, "more GPU")
                         : "");
}

std::string find_unequal_settings(std::span<const GpuReport> by_rank,
                                  const std::vector<int>& members, const HostMap& host_map) {
  if (members.empty()) return "";
  const std::vector<std::string>& first_settings = by_rank[members.front()].settings;
  std::vector<std::string> differences(by_rank.size());
  for (std::size_t i = 0; i < first_settings.size(); ++i) {
    const auto agrees = [&](int rank) { return by_rank[rank].settings.at(i) == first_settings[i]; };
    if (std::ranges::all_of(members, agrees)) continue;
    for (const int rank : members) {
      differences[rank] += (differences[rank].empty() ? "" : ", ") + by_rank[rank].settings[i];
    }
  }
  return differences[members.front()].empty() ? "" : host_map.fold(differences);
}

std::string find_fallback_reason(std::span<const GpuReport> by_rank, const GpuInventory& inventory,
                                 const HostMap& host_map) {
  std::vector<int> without_gpu;
  std::vector<int> on_mig;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (by_rank[rank].uuid.empty()) without_gpu.push_back(rank);
    if (is_mig(by_rank[rank])) on_mig.push_back(rank);
  }
  if (!inventory.shared_gpus.empty()) return inventory.shared_gpus;
  if (!without_gpu.empty()) return "there is no GPU for " + host_map.describe(without_gpu);
  if (by_rank.size() == 1) return "";
  if (!on_mig.empty())
    return "NCCL does not support the MIG device of " + host_map.describe(on_mig);
  return inventory.nccl_problem;
}

std::string find_nccl_problem(std::span<const GpuReport> by_rank, const std::vector<int>& members,
                              const HostMap& host_map) {
  std::vector<std::string> problems(by_rank.size());
  std::ranges::transform(by_rank, problems.begin(), &GpuReport::nccl_problem);
  if (!std::ranges::all_of(problems, &std::string::empty)) return host_map.fold(problems);
  const std::string unequal = find_unequal_settings(by_rank, members, host_map);
  if (unequal.empty()) return "";
  return fmt::format(
      "NCCL would hang, because ranks differ in its version or settings. Give all the same "
      "library, nccl.conf and variables (mpirun -x NAME):\n  {}",
      unequal);
}

}  // namespace

std::string GpuReport::to_text() const {
  std::string text = fmt::format("{}\n{}\n{}\n{}", uuid, pci_bus_id, host_id, nccl_problem);
  for (const std::string& setting : settings) text.append("\n").append(setting);
  return text;
}

GpuReport GpuReport::from_text(std::string_view text) {
  const std::vector<std::string_view> lines = split(text, '\n');
  return {.uuid = std::string(lines.at(0)),
          .pci_bus_id = std::string(lines.at(1)),
          .host_id = std::string(lines.at(2)),
          .nccl_problem = std::string(lines.at(3)),
          .settings = {lines.begin() + 4, lines.end()}};
}

void add_nccl_conf(Environment& environment, std::string_view text) {
  for (const std::string_view line : split(text, '\n')) {
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos || line.starts_with('#')) continue;
    environment.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
}

std::vector<std::string> nccl_settings(const Environment& environment) {
  std::vector<std::string> settings;
  for (const char* const name : compared_variables) {
    const std::optional<std::string> value = variable(environment, name);
    settings.push_back(name + (value ? "=" + in_quotes(upper_case(*value)) : " unset"));
  }
  return settings;
}

GpuInventory make_inventory(std::span<const GpuReport> by_rank, const HostMap& host_map) {
  GpuInventory inventory;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (!by_rank[rank].uuid.empty()) inventory.members.push_back(rank);
  }
  inventory.shared_gpus = find_shared_gpus(by_rank, inventory.members, host_map);
  inventory.nccl_problem = find_nccl_problem(by_rank, inventory.members, host_map);
  inventory.host_fallback_reason = find_fallback_reason(by_rank, inventory, host_map);
  return inventory;
}

}  // namespace distinit::detail::device
