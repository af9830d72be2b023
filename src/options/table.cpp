// The table of all options, with each one's parser, default and help text. To add an option, add a
// field to `Options` and a row to `option_specs`.

#include "options/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "options/values.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

// A grammar converts one type of value. Its `parse` takes trimmed text, and returns nothing if that
// is invalid. Its `print` does the reverse.

struct SeedGrammar {
  static auto parse(std::string_view text) { return parse_number<std::uint64_t>(text); }
  static std::string print(std::uint64_t seed) { return std::to_string(seed); }
};

struct SwitchGrammar {
  static auto parse(std::string_view text) { return parse_switch(text); }
  static std::string print(bool on) { return on ? "on" : "off"; }
};

/// A whole number in a range. If the range includes 0, that value is spelled "auto".
template <int Least, int Most>
struct CountGrammar {
  static std::optional<int> parse(std::string_view text) {
    const auto count = lower_case(text) == "auto" ? 0 : parse_number<int>(text);
    return count && *count >= Least && *count <= Most ? count : std::nullopt;
  }
  static std::string print(int count) {
    return count == 0 && Least == 0 ? "auto" : std::to_string(count);
  }
};

/// A number of steps, where 0 is spelled "off".
struct IntervalGrammar {
  static std::optional<int> parse(std::string_view text) {
    const auto steps = lower_case(text) == "off" ? 0 : parse_number<int>(text);
    return steps && *steps >= 0 ? steps : std::nullopt;
  }
  static std::string print(int steps) { return steps == 0 ? "off" : std::to_string(steps); }
};

struct DurationGrammar {
  static auto parse(std::string_view text) { return parse_duration(text); }
  static std::string print(Seconds duration) { return fmt::format("{}s", duration.count()); }
};

struct PathGrammar {
  static std::optional<std::string> parse(std::string_view text) {
    if (text.empty() || text.find('\0') != std::string_view::npos) return std::nullopt;
    return std::string(text);
  }
  static std::string print(const std::string& path) { return path; }
};

/// For a string field with a syntax of its own, such as `gpus`. It validates and normalizes the
/// text.
template <auto Parse>
struct StringGrammar {
  static std::optional<std::string> parse(std::string_view text) {
    const auto value = Parse(text);
    return value ? std::optional(to_text(*value)) : std::nullopt;
  }
  static std::string print(const std::string& text) { return parse(text).value_or(text); }
};

/// `Names` is in the order of the enumerators.
template <class Enum, const auto& Names>
struct EnumGrammar {
  static std::optional<Enum> parse(std::string_view text) {
    std::string word = lower_case(text);
    std::ranges::replace(word, '_', '-');
    const auto found = std::ranges::find(Names, word == "warning" ? "warn" : word);
    if (found == Names.end()) return std::nullopt;
    return static_cast<Enum>(found - Names.begin());
  }
  static std::string print(Enum value) {
    const auto index = static_cast<std::size_t>(value);
    return index < Names.size() ? Names[index] : std::to_string(index);
  }
};

template <auto Member, class Grammar>
constexpr OptionField field_of{.parse =
                                   [](std::string_view text, Options& options) {
                                     const auto value = Grammar::parse(trimmed(text));
                                     if (value) options.*Member = value;
                                     return value.has_value();
                                   },
                               .print = [](const Options& options) -> std::optional<std::string> {
                                 if (!(options.*Member)) return std::nullopt;
                                 return Grammar::print(*(options.*Member));
                               },
                               .is_switch = std::is_same_v<Grammar, SwitchGrammar>};

constexpr std::array derivation_names{"offset", "hashed", "shared"};
constexpr std::array overflow_names{"hide-rank", "hide-host", "share", "error"};
constexpr std::array visibility_names{"narrow", "select"};
constexpr std::array bind_names{"none", "cores"};
constexpr std::array level_names{"debug", "info", "warn", "error", "off"};

constexpr std::string_view switch_values = "on or off (1/0, true/false, yes/no)";
constexpr std::string_view thread_values = "auto, or a count from 1 to 65536";
constexpr std::string_view duration_values = "seconds, or a time such as 5min or 2h; 0 is no limit";
constexpr bool job_wide = true;

constexpr auto option_specs = std::to_array<OptionSpec>({
    {"seed", field_of<&Options::seed, SeedGrammar>, "", "a whole number from 0 to 2^64-1",
     "The master seed; without it, rank 0 draws one and prints it", job_wide},
    {"seed_derivation",
     field_of<&Options::seed_derivation, EnumGrammar<SeedDerivation, derivation_names>>, "offset",
     "offset, hashed or shared", "How a rank's seed follows from the master seed", job_wide},
    {"deterministic", field_of<&Options::deterministic, SwitchGrammar>, "off", switch_values,
     "Use deterministic kernels, and by default one intra-op thread", job_wide},
    {"gpus", field_of<&Options::gpus, StringGrammar<parse_gpu_request>>, "auto",
     "auto, none, -1, distinct indices or UUIDs such as 1,2, free, or free:0.5",
     "Which of the visible GPUs the job may use"},
    {"gpus_per_rank", field_of<&Options::gpus_per_rank, CountGrammar<1, max_gpus>>, "1",
     "a count from 1 to 1024", "How many GPUs each rank gets"},
    {"gpu_overflow", field_of<&Options::gpu_overflow, EnumGrammar<GpuOverflow, overflow_names>>,
     "hide-rank", "hide-rank, hide-host, share or error",
     "What happens on a host with more ranks than GPUs"},
    {"gpu_visibility",
     field_of<&Options::gpu_visibility, EnumGrammar<GpuVisibility, visibility_names>>, "narrow",
     "narrow or select", "Hide the other GPUs, or only make the rank's own current"},
    {"gpu_memory_limit", field_of<&Options::gpu_memory_limit, StringGrammar<parse_memory_limit>>,
     "none", "none, a number of MiB (1 or more), a size such as 4GiB, or a share such as 50%",
     "The most memory that a rank's allocators take on each GPU"},
    {"gpu_memory_growth", field_of<&Options::gpu_memory_growth, SwitchGrammar>, "on", switch_values,
     "Take GPU memory as it is needed, not at the start"},
    {"allow_parallel_threads", field_of<&Options::allow_parallel_threads, SwitchGrammar>, "on",
     switch_values, "Off means one intra-op and one inter-op thread"},
    {"intra_op_threads", field_of<&Options::intra_op_threads, CountGrammar<0, max_threads>>, "auto",
     thread_values, "How many threads one operation uses"},
    {"inter_op_threads", field_of<&Options::inter_op_threads, CountGrammar<0, max_threads>>, "auto",
     thread_values, "How many operations run concurrently"},
    {"bind", field_of<&Options::bind, EnumGrammar<Bind, bind_names>>, "none", "none or cores",
     "Give each rank whole cores of its own, near its GPU"},
    {"init_timeout", field_of<&Options::init_timeout, DurationGrammar>, "300s", duration_values,
     "The deadline for start-up"},
    {"collective_timeout", field_of<&Options::collective_timeout, DurationGrammar>, "1800s",
     duration_values, "How long a collective waits for a rank"},
    {"trace", field_of<&Options::trace, PathGrammar>, "", "the path of a folder",
     "Where rank 0 writes the audit trace", job_wide},
    {"log_level", field_of<&Options::log_level, EnumGrammar<LogLevel, level_names>>, "warn",
     "debug, info, warn, error or off", "The lowest severity that is logged"},
    {"tf32", field_of<&Options::tf32, SwitchGrammar>, "", switch_values,
     "Allow TensorFloat-32; it is off by default if the job is deterministic", job_wide},
    {"stop_signals", field_of<&Options::stop_signals, StringGrammar<parse_signals>>, "",
     "none, or a list of TERM, USR1, USR2, INT, HUP, QUIT and XCPU",
     "The signals that make should_stop true, so that the job can save and stop", job_wide},
    {"portable", field_of<&Options::portable, SwitchGrammar>, "off", switch_values,
     "The same bits on any x86-64 CPU with AVX2 and FMA", job_wide},
    {"strict", field_of<&Options::strict, SwitchGrammar>, "on", switch_values,
     "Refuse a result that is known to be wrong; off only warns", job_wide},
    {"spot_check", field_of<&Options::spot_check, IntervalGrammar>, "off",
     "off, or a number of steps", "The number of steps between checks for faulty hardware",
     job_wide},
    {"exclude_gpus", field_of<&Options::exclude_gpus, StringGrammar<parse_excluded_gpus>>, "none",
     "none, or distinct UUIDs such as GPU-5a1f,GPU-90c2", "GPUs that no rank may get", job_wide},
});

}  // namespace

std::string OptionSpec::flag() const {
  std::string text = fmt::format("--{}", name);
  std::ranges::replace(text, '_', '-');
  return text;
}

std::string OptionSpec::variable() const { return "DISTINIT_" + upper_case(name); }

std::span<const OptionSpec> option_table() { return option_specs; }

const OptionSpec* find_option(std::string_view name) {
  const auto* const found = std::ranges::find(option_specs, name, &OptionSpec::name);
  return found == option_specs.end() ? nullptr : found;
}

std::vector<std::pair<std::string, std::string>> option_texts(const Options& options) {
  std::vector<std::pair<std::string, std::string>> texts;
  for (const OptionSpec& spec : option_specs) {
    if (auto text = spec.field.print(options)) texts.emplace_back(spec.name, *std::move(text));
  }
  return texts;
}

}  // namespace distinit::detail
