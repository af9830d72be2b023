// Merges the options from all their sources: the program, flags, environment variables and rank 0.

#include "options/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "options/table.hpp"
#include "support/job_events.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// These DISTINIT_ variables are not options, but must not be reported as unknown. `distinit exec`
/// and ranks set the first four for their children. The next two are read before any option
/// is. `distinit run` sets the last.
constexpr std::array exported_variables{
    "DISTINIT_MASTER_SEED", "DISTINIT_RANK_SEED",  "DISTINIT_EXEC", "DISTINIT_PARENT",
    "DISTINIT_LIBMPI",      "DISTINIT_JOB_SECRET", events_variable};

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

const OptionSpec& nearest_option(std::string_view name) {
  const std::string wanted = lower_case(name.substr(0, 100));
  return *std::ranges::min_element(
      option_table(), {}, [&](const OptionSpec& spec) { return edit_distance(wanted, spec.name); });
}

std::string spelling_of(const OptionSpec& spec, Origin origin) {
  if (origin == Origin::variable) return spec.variable();
  return origin == Origin::flag ? spec.flag() : "the program";
}

void warn_of_unknown_variables(const Environment& environment, Findings& findings) {
  constexpr std::string_view prefix = "DISTINIT_";
  for (const auto& [name, value] : environment) {
    if (!upper_case(name).starts_with(prefix) || trimmed(value).empty()) continue;
    const std::string nearest = nearest_option(name.substr(prefix.size())).variable();
    if (name == nearest || std::ranges::count(exported_variables, name) > 0) continue;
    findings.warnings.push_back(fmt::format(
        "the variable {} is unknown and ignored; did you mean {}?", in_quotes(name), nearest));
  }
}

}  // namespace

Settings read_settings(const OptionSources& sources, const Environment& environment,
                       Findings& findings) {
  // Later sources overwrite earlier ones.
  Settings given;
  for (const auto& [name, text] : option_texts(sources.defaults)) {
    given[name] = {text, Origin::program_default};
  }
  for (const OptionSpec& spec : option_table()) {
    if (const auto text = variable(environment, spec.variable())) {
      given[std::string(spec.name)] = {*text, Origin::variable};
    }
  }
  for (const auto& [name, text] : option_texts(sources.code)) given[name] = {text, Origin::code};
  for (const auto& [name, text] : sources.flags.entries())
    given[name] = {text, sources.origin_of_flags};

  Settings settings;
  for (const auto& [name, setting] : given) {
    const OptionSpec* const spec = find_option(name);
    Options parsed;
    if (spec == nullptr) {
      findings.errors.push_back(fmt::format("there is no option {}; did you mean {}?",
                                            in_quotes(name), nearest_option(name).name));
    } else if (spec->field.parse(setting.text, parsed)) {
      settings[name] = {*spec->field.print(parsed), setting.origin};
    } else {
      findings.errors.push_back(fmt::format("{} cannot be {} (from {}); use {}", name,
                                            in_quotes(setting.text),
                                            spelling_of(*spec, setting.origin), spec->allowed));
    }
  }
  warn_of_unknown_variables(environment, findings);
  return settings;
}

Settings with_rank_zero(Settings own, const Settings& rank_zero, Findings& findings) {
  for (const OptionSpec& spec : option_table()) {
    const std::string name(spec.name);
    const bool was_given = own.contains(name) && own[name].origin > Origin::rank_zero;
    if (was_given && !spec.is_job_wide) continue;

    const auto theirs = rank_zero.find(name);
    const std::string_view effective =
        theirs == rank_zero.end() ? spec.default_text : theirs->second.text;
    if (was_given && own[name].text != effective) {
      findings.warnings.push_back(fmt::format(
          "{} {} (from {}) is ignored: rank 0's value overrides it for the whole job, and is {}",
          name, in_quotes(own[name].text), spelling_of(spec, own[name].origin),
          effective.empty() ? "unset" : in_quotes(effective)));
    }
    if (theirs != rank_zero.end()) {
      own[name] = {theirs->second.text, Origin::rank_zero};
    } else if (spec.is_job_wide) {
      own.erase(name);
    }
  }
  return own;
}

Options options_of(const Settings& settings) {
  Options options;
  for (const OptionSpec& spec : option_table()) {
    const auto given = settings.find(spec.name);
    if (given == settings.end() || !spec.field.parse(given->second.text, options)) {
      spec.field.parse(spec.default_text, options);
    }
  }
  if (!options.tf32) options.tf32 = !*options.deterministic;
  return options;
}

std::string with_strict_hint(std::string_view message) {
  return fmt::format("{}\n  To go on anyway, set the option strict=off, or DISTINIT_STRICT=off",
                     message);
}

}  // namespace distinit::detail
