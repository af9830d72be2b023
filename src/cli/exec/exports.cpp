#include "cli/exec/exports.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "facts/gpus.hpp"
#include "options/table.hpp"
#include "plan/variables.hpp"
#include "plan/visible_devices.hpp"
#include "runtime/portable.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::Environment;

std::vector<std::string> visible_uuids(const detail::GpuFacts& facts) {
  std::vector<std::string> uuids;
  for (const detail::VisibleGpu& gpu : visible_gpus(facts)) uuids.push_back(gpu.device.uuid);
  return uuids;
}

std::string as_device_list(std::span<const std::string> uuids) {
  return fmt::to_string(fmt::join(uuids, ","));
}

/// The visible GPUs, with the rank's own first. The current device is lost in exec(), but a program
/// starts on the first device of its list.
std::string own_gpus_first(const detail::GpuFacts& facts, const detail::GpuPlan& plan) {
  std::vector<std::string> uuids = visible_uuids(facts);
  std::ranges::stable_sort(uuids, {}, [&](const std::string& uuid) {
    return std::ranges::find(plan.devices, uuid, &Gpu::uuid);
  });
  return as_device_list(uuids);
}

/// TensorFlow's level 1 hides its notes, level 2 also its warnings, and level 3 also its errors.
std::string tensorflow_log_level(LogLevel level) {
  constexpr std::array by_our_level{"0", "0", "1", "2", "3"};  // From debug to off.
  return by_our_level.at(static_cast<std::size_t>(level));
}

}  // namespace

Environment exports_for(const detail::RankFacts& facts, const detail::RankPlan& plan,
                        const Environment& inherited, detail::Findings& findings) {
  const Options options = options_of(facts.settings);
  Environment variables = variables_for(plan, options, inherited, detail::Target::other_program);
  if (*options.portable) variables.merge(portable_variables(inherited, findings));
  const auto set_default = [&](const char* name, const std::string& value) {
    const auto kept = detail::variable(inherited, name);
    if (!kept) variables[name] = value;
    return kept.value_or(value);
  };
  set_default("PYTHONHASHSEED", "0");
  set_default("TF_CPP_MIN_LOG_LEVEL", tensorflow_log_level(*options.log_level));

  const auto set_default_seed = [&](const char* name, std::uint64_t seed) {
    const std::string effective = set_default(name, std::to_string(seed));
    if (effective == std::to_string(seed)) return;
    findings.warnings.push_back(
        fmt::format("{} was set to {} and is left unchanged; unset it to get {}", name,
                    detail::in_quotes(effective), seed));
  };
  if (options.seed) {
    set_default_seed("DISTINIT_MASTER_SEED", *options.seed);
    set_default_seed("DISTINIT_RANK_SEED", plan.seed);
  }

  if (options.gpu_visibility == GpuVisibility::select && !plan.gpu.devices.empty()) {
    variables[detail::visible_devices_variable] = own_gpus_first(facts.gpu, plan.gpu);
  } else if (plan.gpu.visible_devices) {
    variables[detail::visible_devices_variable] = *plan.gpu.visible_devices;
  }
  return variables;
}

Environment option_exports(const detail::Settings& settings) {
  Environment variables;
  for (const auto& [name, setting] : settings) {
    variables[detail::find_option(name)->variable()] = setting.text;
  }
  return variables;
}

Environment torch_device_exports(const detail::GpuFacts& facts,
                                 std::span<const std::vector<std::string>> gpus_by_local_rank,
                                 int local_rank) {
  const std::vector<std::string>& own_uuids = gpus_by_local_rank[local_rank];
  if (own_uuids.empty()) return {{"LOCAL_RANK", std::to_string(local_rank)}};

  // A process can use only the first MIG device in its list, which cannot also hold whole GPUs.
  if (detail::is_mig_device(own_uuids.front()))
    return {{"LOCAL_RANK", "0"}, {detail::visible_devices_variable, as_device_list(own_uuids)}};
  std::vector<std::string> allowed = visible_uuids(facts);
  std::erase_if(allowed, [&](const std::string& uuid) {
    return detail::is_mig_device(uuid) && std::ranges::count(own_uuids, uuid) == 0;
  });
  std::vector<std::string> list;
  for (const std::vector<std::string>& gpus : gpus_by_local_rank) {
    for (const std::string& uuid : gpus) {
      if (std::ranges::count(allowed, uuid) > std::ranges::count(list, uuid)) list.push_back(uuid);
    }
  }
  return {{"LOCAL_RANK", std::to_string(std::ranges::find(list, own_uuids.front()) - list.begin())},
          {detail::visible_devices_variable, as_device_list(list)}};
}

}  // namespace distinit::cli
