// Parses and prints the values of the options gpus, gpu_memory_limit and stop_signals, and
// durations and switches.

#include "options/values.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <set>
#include <span>

#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr double mebibyte = 1024.0 * 1024.0;

using NamedSignal = std::pair<std::string_view, int>;
constexpr auto named_signals = std::to_array<NamedSignal>({{"TERM", SIGTERM},
                                                           {"USR1", SIGUSR1},
                                                           {"USR2", SIGUSR2},
                                                           {"INT", SIGINT},
                                                           {"HUP", SIGHUP},
                                                           {"QUIT", SIGQUIT},
                                                           {"XCPU", SIGXCPU}});

struct Unit {
  std::string_view suffix;
  double factor;
};

/// Parses a non-negative number that is followed by one of `units`, and scales it by that unit.
std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units) {
  for (const Unit& unit : units) {
    if (!text.ends_with(unit.suffix)) continue;
    const auto number =
        parse_number<double>(trimmed(text.substr(0, text.size() - unit.suffix.size())));
    if (number && std::isfinite(*number) && !std::signbit(*number)) return *number * unit.factor;
  }
  return std::nullopt;
}

std::optional<std::string> parse_gpu_entry(std::string_view text) {
  if (const auto index = parse_number<unsigned>(text); index && *index < max_gpus) {
    return std::to_string(*index);
  }
  const bool is_uuid = (text.starts_with("gpu-") || text.starts_with("mig-")) && text.size() > 4 &&
                       text.find_first_not_of("0123456789abcdef-", 4) == std::string_view::npos;
  if (!is_uuid) return std::nullopt;
  return upper_case(text.substr(0, 4)).append(text.substr(4));
}

}  // namespace

std::optional<GpuRequest> parse_gpu_request(std::string_view text) {
  using enum GpuRequest::Kind;
  const std::string word = lower_case(trimmed(text));
  if (word == "auto") return GpuRequest{automatic};
  if (word == "none" || word == "-1") return GpuRequest{none};
  if (word == "free") return GpuRequest{emptiest};
  if (word.starts_with("free:")) {
    const auto share = parse_number<double>(trimmed(std::string_view(word).substr(5)));
    if (share && *share >= 0 && *share < 1) return GpuRequest{free_enough, {}, *share};
    return std::nullopt;
  }

  GpuRequest request{listed};
  for (const std::string_view part : split(word, ',')) {
    const auto entry = parse_gpu_entry(trimmed(part));
    if (!entry || std::ranges::count(request.entries, *entry) > 0) return std::nullopt;
    request.entries.push_back(*entry);
    if (request.entries.size() > max_gpus) return std::nullopt;
  }
  return request;
}

std::optional<GpuRequest> parse_excluded_gpus(std::string_view text) {
  std::optional<GpuRequest> request = parse_gpu_request(text);
  if (!request || request->kind == GpuRequest::Kind::none) return request;
  const auto is_index = [](const std::string& entry) {
    return parse_number<int>(entry).has_value();
  };
  if (request->entries.empty() || std::ranges::any_of(request->entries, is_index))
    return std::nullopt;
  return request;
}

GpuRequest gpu_request_of(const Options& options) {
  GpuRequest request = *parse_gpu_request(*options.gpus);
  request.excluded = parse_excluded_gpus(options.exclude_gpus.value_or("none"))->entries;
  return request;
}

std::string to_text(const GpuRequest& request) {
  switch (request.kind) {
    case GpuRequest::Kind::none:
      return "none";
    case GpuRequest::Kind::listed:
      return fmt::to_string(fmt::join(request.entries, ","));
    case GpuRequest::Kind::emptiest:
      return "free";
    case GpuRequest::Kind::free_enough:
      return fmt::format("free:{}", request.free_share);
    default:
      return "auto";
  }
}

std::uint64_t MemoryLimit::bytes_of(std::uint64_t total) const {
  return bytes > 0 ? bytes : static_cast<std::uint64_t>(static_cast<double>(total) * percent / 100);
}

std::optional<MemoryLimit> parse_memory_limit(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "none") return MemoryLimit{};
  if (const auto percent = parse_quantity(word, std::array{Unit{"%", 1}})) {
    if (*percent > 0 && *percent <= 100) return MemoryLimit{.percent = *percent};
    return std::nullopt;
  }

  // As in Slurm and Docker, M and G are the binary units.
  constexpr auto units = std::to_array<Unit>({{"", mebibyte},
                                              {"mib", mebibyte},
                                              {"m", mebibyte},
                                              {"mb", 1e6},
                                              {"gib", 1024 * mebibyte},
                                              {"g", 1024 * mebibyte},
                                              {"gb", 1e9}});
  const auto bytes = parse_quantity(word, units);
  if (!bytes || *bytes < mebibyte || *bytes > 0x1p50) return std::nullopt;
  return MemoryLimit{.bytes = static_cast<std::uint64_t>(*bytes)};
}

std::string to_text(const MemoryLimit& limit) {
  if (limit.percent > 0) return fmt::format("{}%", limit.percent);
  if (limit.bytes == 0) return "none";
  return fmt::format("{}MiB", static_cast<double>(limit.bytes) / mebibyte);
}

std::optional<Signals> parse_signals(std::string_view text) {
  const std::string list = upper_case(trimmed(text));
  if (list == "NONE") return Signals{};
  std::set<const NamedSignal*> chosen;
  for (std::string_view word : split(list, ',')) {
    word = trimmed(word);
    if (word.starts_with("SIG")) word.remove_prefix(3);
    const auto* const found = std::ranges::find_if(named_signals, [word](const NamedSignal& one) {
      return word == one.first || parse_number<int>(word) == one.second;
    });
    if (found == named_signals.end()) return std::nullopt;
    chosen.insert(found);
  }
  Signals signals;
  for (const NamedSignal* const one : chosen) signals.numbers.push_back(one->second);
  return signals;
}

std::string to_text(const Signals& signals) {
  std::vector<std::string_view> names(signals.numbers.size());
  std::ranges::transform(signals.numbers, names.begin(), name_of_signal);
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ","));
}

std::string_view name_of_signal(int number) {
  const auto* const found = std::ranges::find(named_signals, number, &NamedSignal::second);
  return found != named_signals.end() ? found->first : "?";
}

std::optional<Seconds> parse_duration(std::string_view text) {
  constexpr auto units =
      std::to_array<Unit>({{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}});
  // The limit is thirty years, so that a deadline in nanoseconds cannot overflow.
  constexpr double longest = 1e9;
  const std::string word = lower_case(trimmed(text));
  const auto seconds = word == "none" ? 0.0 : parse_quantity(word, units);
  if (!seconds || *seconds > longest) return std::nullopt;
  return Seconds(*seconds);
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

}  // namespace distinit::detail
