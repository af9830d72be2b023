// Chooses the likely causes that `check` and `diff` report when two audited runs differ.

#include "trace/causes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

namespace distinit::cli {
namespace {

/// The sections of a header. The table of causes has an entry with each of these names.
constexpr auto header_sections =
    std::to_array<std::string_view>({"threads", "hardware", "libraries", "variables", "options"});

/// The other options either cannot change bits, or are compared through their effect on the seed,
/// the threads and the GPUs.
constexpr auto options_that_change_bits = std::to_array<std::string_view>(
    {"deterministic", "seed_derivation", "gpu_memory_limit", "portable"});

std::string setting_of(const TraceHeader& header, const std::string& key) {
  return key == "options.portable" && !is_portable(header) ? "off" : header.setting(key);
}

bool hardware_can_change_bits(const std::string& key, const TraceHeader& one,
                              const TraceHeader& other) {
  if (key == "hardware.gpus") return true;
  // Traces of release 0.1 have no cpu_kind. An emulator matters only through the CPU that it shows.
  return key != "hardware.emulator" && one.settings.contains(key) && other.settings.contains(key) &&
         !(is_portable(one) && is_portable(other));
}

bool can_change_bits(std::string_view kind, std::string_view name, bool threads_differ) {
  if (kind == "options") return std::ranges::count(options_that_change_bits, name) > 0;
  return !(threads_differ && name.ends_with("_NUM_THREADS"));
}

std::vector<Cause> causes_in_headers(const TraceHeader& expected, const TraceHeader& found) {
  std::set<std::string> keys;
  for (const TraceHeader* header : {&expected, &found}) {
    for (const auto& [key, value] : header->settings) keys.insert(key);
  }
  std::vector<Cause> causes;
  for (const std::string_view kind : header_sections) {
    const bool threads_differ = !causes.empty() && causes.front().kind == "threads";
    const std::string prefix = fmt::format("{}.", kind);
    std::vector<std::string> changes;
    for (const std::string& key : keys) {
      if (!key.starts_with(prefix) || setting_of(expected, key) == setting_of(found, key)) continue;
      const std::string name = key.substr(prefix.size());
      if (!can_change_bits(kind, name, threads_differ)) continue;
      if (kind == "hardware" && !hardware_can_change_bits(key, expected, found)) continue;
      changes.push_back(
          fmt::format("{} is {}, not {}", name, setting_of(found, key), setting_of(expected, key)));
    }
    if (!changes.empty())
      causes.push_back(cause_of(kind, fmt::to_string(fmt::join(changes, "; "))));
  }
  return causes;
}

bool are_portable_on_two_cpus(const TraceHeader& expected, const TraceHeader& found) {
  return is_portable(expected) && is_portable(found) &&
         setting_of(expected, "hardware.cpu_kind") != setting_of(found, "hardware.cpu_kind");
}

Cause cause_in_program(const Difference& first, bool same_layout) {
  if (first.before_the_start) return cause_of("starts_late");
  if (first.past_the_end) return cause_of("fewer_records");
  if (!first.expected || !first.found || first.expected->name != first.found->name) {
    const bool is_replicated = first.either().leaf == Record::everywhere;
    return cause_of(is_replicated ? "other_replicated_calls" : "other_record_calls");
  }
  const bool is_drift = first.severity == Severity::rounding;
  if (same_layout) return cause_of(is_drift ? "drift_on_same_layout" : "gross_on_same_layout");
  return cause_of(is_drift ? "drift_between_layouts" : "gross_between_layouts");
}

/// Different threads, CPUs and libraries change only the rounding. That can look like a gross
/// difference in a sum that cancels to nearly zero, but it cannot change a leaf's inputs or a run's
/// audit calls.
bool rounding_could_explain(const Difference& first) {
  constexpr double amplified_rounding = 1e-3;
  if (first.severity != Severity::gross) return first.severity == Severity::rounding;
  return rounds(first.found->dtype) &&
         (first.found->leaf == Record::everywhere ||
          gap_between(*first.expected, *first.found) < amplified_rounding);
}

}  // namespace

std::vector<Cause> likely_causes(const TraceHeader& expected, const TraceHeader& found,
                                 const std::optional<Difference>& first) {
  std::vector<Cause> causes = causes_in_headers(expected, found);
  if (expected.seed != found.seed) {
    causes.insert(causes.begin(), cause_of("seed", found.seed, expected.seed));
  } else if (first) {
    const bool same_layout = expected.layout == found.layout;
    const bool is_explained =
        same_layout && first->severity == Severity::rounding && !causes.empty();
    if (!is_explained) {
      causes.insert(rounding_could_explain(*first) ? causes.end() : causes.begin(),
                    cause_in_program(*first, same_layout));
    }
  }
  if (first && are_portable_on_two_cpus(expected, found))
    causes.push_back(cause_in_cpu(/*has_portable=*/true));
  return causes;
}

bool is_portable(const TraceHeader& header) { return header.setting("options.portable") == "on"; }

Cause cause_in_cpu(bool has_portable) {
  return cause_of(has_portable ? "other_cpu_despite_portable" : "other_cpu");
}

}  // namespace distinit::cli
