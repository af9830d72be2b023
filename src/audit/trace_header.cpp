#include "audit/trace_header.hpp"

#include <fmt/ranges.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "audit/libraries.hpp"
#include "audit/record.hpp"
#include "collective/job.hpp"
#include "facts/emulator.hpp"
#include "facts/kernel_variables.hpp"
#include "facts/processor.hpp"
#include "facts/thread_runtimes.hpp"
#include "options/table.hpp"
#include "support/environment.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using HeaderJson = nlohmann::ordered_json;

// A trace holds these and the `kernel_variables`, and never the whole environment. Traces get
// attached to bug reports, and environments hold secrets.
constexpr auto other_variables_that_change_bits = std::to_array<const char*>({
    "BLIS_NUM_THREADS",
    "MKL_DYNAMIC",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_NVLS_ENABLE",
    "NCCL_PROTO",
    "OMP_DYNAMIC",
    "OMP_NUM_THREADS",
    "OMP_SCHEDULE",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHASHSEED",
    "TF_DETERMINISTIC_OPS",
    "TF_ENABLE_ONEDNN_OPTS",
    "XLA_FLAGS",
});

std::string one_line(const HeaderJson& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, HeaderJson::error_handler_t::replace);
}

/// The ranks of each host, such as "2+1".
std::string layout_of(const HostMap& host_map) {
  std::vector<int> sizes(host_map.host_names.size());
  for (const int host : host_map.host_of) ++sizes[host];
  return fmt::to_string(fmt::join(sizes, "+"));
}

/// Lists each distinct setting once, with the ranks that have it. These are not `Group` objects.
HeaderJson groups_of(std::span<const std::string> settings) {
  std::map<std::string_view, std::vector<int>> ranks_with;
  for (int rank = 0; rank < std::ssize(settings); ++rank) {
    // A rank of a failed job may not have sent its setting.
    if (!settings[rank].empty()) ranks_with[settings[rank]].push_back(rank);
  }
  HeaderJson groups = HeaderJson::array();
  for (const auto& [setting, ranks] : ranks_with) {
    groups.push_back({{"ranks", format_ranges(ranks)}});
    groups.back().update(HeaderJson::parse(setting));
  }
  return groups;
}

}  // namespace

std::string json_string(std::string_view text) { return one_line(text); }

std::string rank_setting(const Context& dist) {
  HeaderJson setting;
  setting["threads"] = {{"intra_op", dist.intra_op_threads()},
                        {"inter_op", dist.inter_op_threads()}};
  for (const auto& [runtime, count] : runtime_thread_counts()) setting["threads"][runtime] = count;

  std::string gpus;
  for (const Gpu& gpu : dist.gpus()) {
    gpus += (gpus.empty() ? "" : ", ") + (gpu.name.empty() ? "unknown" : gpu.name);
  }
  setting["hardware"] = {{"cpu", processor_model()},
                         {"instruction_set", instruction_set()},
                         {"cpu_kind", cpu_kind()},
                         {"gpus", gpus.empty() ? "none" : gpus}};
  if (const auto emulator = emulator_command(); !emulator.empty())
    setting["hardware"]["emulator"] = fmt::to_string(fmt::join(emulator, " "));
  setting["libraries"] = loaded_libraries();
  setting["libraries"]["distinit"] = version();

  setting["variables"] = HeaderJson::object();
  const Environment environment = read_environment();
  std::set<std::string> names(kernel_variables.begin(), kernel_variables.end());
  names.insert(other_variables_that_change_bits.begin(), other_variables_that_change_bits.end());
  for (const std::string& name : names) {
    if (const auto value = variable(environment, name)) setting["variables"][name] = *value;
  }
  return one_line(setting);
}

std::string trace_header(const Context& dist, std::span<const std::string> settings) {
  const HostMap& host_map = channel_of(dist).host_map();
  HeaderJson options = HeaderJson::object();
  for (const auto& [name, value] : option_texts(dist.options())) options[name] = value;
  return one_line({{"type", "header"},
                   {"format", trace_format},
                   {"seed", std::to_string(dist.master_seed())},
                   {"ranks", dist.size()},
                   {"layout", layout_of(host_map)},
                   {"hosts", host_map.host_names},
                   {"adapters_count_from", 1},
                   {"options", options},
                   {"groups", groups_of(settings)}});
}

}  // namespace distinit::detail
