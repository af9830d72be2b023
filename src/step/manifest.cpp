// A checkpoint's manifest lists the settings that affect the bits. This file makes the job's
// entries, and refuses a resume under other settings.

#include "step/manifest.hpp"

#include <fmt/format.h>

#include <distinit/context.hpp>
#include <distinit/detail/strict.hpp>

#include "collective/job.hpp"
#include "facts/kernel_variables.hpp"
#include "step/hardware.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr const char* manifest_version = "1";

/// These two entries are recorded but not compared. A checkpoint must resume under every later
/// release of distinit, and the weights are verified when they are loaded.
bool is_only_a_record(std::string_view name) { return name == "distinit" || name == "weights"; }

/// Returns extra advice for the settings that a user cannot simply set back.
std::string_view advice_on(std::string_view name) {
  if (name == "batch_size")
    return ". To split a global batch, divide it by micro_batches and not by the number of ranks";
  if (name == "cpu")
    return ". A run that is to move between kinds of CPU needs the option portable from its start";
  return "";
}

const char* on_or_off(bool is_on) { return is_on ? "on" : "off"; }

}  // namespace

Manifest manifest_of_job(const Group& group, int intra_op_threads, bool has_tensors_on_gpu) {
  const Options& options = group.job().options;
  Manifest manifest{{"version", manifest_version},
                    {"distinit", version()},
                    {"deterministic", on_or_off(*options.deterministic)},
                    {"portable", on_or_off(*options.portable)},
                    {"tf32", on_or_off(*options.tf32)}};
  const std::optional<RankHardware> hardware =
      hardware_of(group, intra_op_threads, has_tensors_on_gpu);
  if (!hardware) return manifest;

  manifest.insert({{"intra_op_threads", std::to_string(hardware->intra_op_threads)},
                   {"cpu", hardware->cpu},
                   {"gpu", hardware->gpu},
                   {"flush_subnormals", on_or_off(hardware->flushes_subnormals)}});
  const Environment environment = read_environment();
  for (const char* name : kernel_variables)
    manifest[name] = variable(environment, name).value_or("unset");
  return manifest;
}

void require_same_settings(const Group& group, const Manifest& saved, const Manifest& current,
                           std::string_view checkpoint) {
  const auto saved_version = saved.find("version");
  if (saved_version == saved.end() || saved_version->second != manifest_version) {
    fail_input(
        "the checkpoint {} has a manifest of version {}, and this release reads version {}; "
        "upgrade distinit",
        in_quotes(checkpoint), saved_version == saved.end() ? "none" : saved_version->second,
        manifest_version);
  }
  std::string differences;
  for (const auto& [name, value] : current) {
    const auto before = saved.find(name);
    if (before == saved.end() || before->second == value || is_only_a_record(name)) continue;
    differences += fmt::format("\n  {} was {} and is now {}{}", name, in_quotes(before->second),
                               in_quotes(value), advice_on(name));
  }
  if (differences.empty()) return;
  const std::string message = fmt::format(
      "the checkpoint {} was made with other settings, so the resumed run would not have the bits "
      "of an uninterrupted one; resume with the checkpoint's settings{}",
      in_quotes(checkpoint), differences);
  refuse_if_strict(group, message, message);
}

}  // namespace distinit::detail
