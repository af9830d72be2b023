#include "trace/causes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

namespace distinit::cli {
namespace {

struct Topic {
  /// The section of the header.
  std::string_view kind;
  std::string_view finding;
  std::string_view remedy;
};

constexpr auto topics = std::to_array<Topic>({
    {"threads", "The thread count differs",
     "Maths libraries split their sums across threads: set `deterministic`, or give all runs one "
     "`intra_op_threads`."},
    {"hardware", "The hardware differs",
     "Results are bitwise reproducible only on one kind of GPU, and on one kind of CPU unless "
     "`portable` is set."},
    {"libraries", "The software differs", "Results are bitwise reproducible only with one build."},
    {"variables", "Variables differ", "Use the same values in all runs."},
    {"options", "Options differ", "Use the same values in all runs."},
});

/// The other options either cannot change bits, or are compared through their effects: the seed,
/// threads and GPUs.
constexpr auto options_that_change_bits = std::to_array<std::string_view>(
    {"deterministic", "seed_derivation", "gpu_memory_limit", "portable"});

std::string setting_of(const TraceHeader& header, const std::string& key) {
  const auto entry = header.settings.find(key);
  if (entry != header.settings.end()) return entry->second;
  return key == "options.portable" ? "off" : "unset";
}

bool hardware_can_change_bits(const std::string& key, const TraceHeader& one,
                              const TraceHeader& other) {
  if (key == "hardware.gpus") return true;
  // Traces of version 0.1 have no cpu_kind, and an emulator is no cause beside the CPU that it is.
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
  for (const auto& [kind, finding, remedy] : topics) {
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
    if (changes.empty()) continue;
    causes.push_back(
        {std::string(kind), fmt::format("{}: {}. {}", finding, fmt::join(changes, "; "), remedy)});
  }
  return causes;
}

bool are_portable_on_two_cpus(const TraceHeader& expected, const TraceHeader& found) {
  return is_portable(expected) && is_portable(found) &&
         setting_of(expected, "hardware.cpu_kind") != setting_of(found, "hardware.cpu_kind");
}

Cause cause_in_program(const Difference& first, bool same_layout) {
  if (first.before_the_start) {
    return {"starts_late",
            "One run starts at a later step, as a resumed one does. Compare the steps that both "
            "have taken, with distinit diff --from-step."};
  }
  if (first.past_the_end) {
    return {"stops_early",
            "One run has fewer steps: it ended early, or it counts its steps from the clock or "
            "from a rank's share of the data."};
  }
  if (!first.expected || !first.found || first.expected->name != first.found->name) {
    if (first.either().leaf == Record::everywhere) {
      return {"calls",
              "The runs make different audit calls. Both must audit the same tensors in the same "
              "order."};
    }
    return {"calls",
            "The runs make different audit calls. Record each leaf on the one rank that computes "
            "it, under its global number and not the rank's."};
  }
  const bool is_rounding = first.severity == Severity::rounding;
  if (same_layout && is_rounding) {
    return {"race",
            "Arithmetic in an order that changes from run to run: atomic additions, racing threads "
            "or an autotuned kernel. Set `deterministic`."};
  }
  if (same_layout) {
    return {"unseeded",
            "An input that the seed does not fix: a generator seeded from the clock or the system, "
            "uninitialised memory, or the order of files or of a hash table."};
  }
  if (is_rounding) {
    return {"sum_order",
            "A sum whose order depends on the layout, such as MPI_Allreduce or a running total on "
            "each rank. Add a fixed number of leaves with TreeSum."};
  }
  return {"rank_dependent",
          "The data order, a random draw or a divisor depends on the rank or on the number of "
          "ranks. Derive them from the master seed, the step and the leaf. A common case is "
          "a loop that draws the next batch inside a micro-batch, as nanoGPT does; draw each batch "
          "in the micro-batch that uses it."};
}

/// Threads, CPUs and libraries change the rounding. In a sum that cancels to noise that can look
/// gross, but it cannot change a leaf's inputs or a run's audit calls.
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
    causes.insert(
        causes.begin(),
        {"seed", fmt::format("The master seed is {}, not {}. Without a seed every run draws "
                             "its own and none repeats: pass --seed, or set DISTINIT_SEED.",
                             found.seed, expected.seed)});
  } else if (first) {
    const bool same_layout = expected.layout == found.layout;
    const bool is_explained =
        same_layout && first->severity == Severity::rounding && !causes.empty();
    if (!is_explained) {
      causes.insert(rounding_could_explain(*first) ? causes.end() : causes.begin(),
                    cause_in_program(*first, same_layout));
    }
  }
  if (first && are_portable_on_two_cpus(expected, found)) causes.push_back(cause_in_cpu(true));
  return causes;
}

bool is_portable(const TraceHeader& header) {
  return setting_of(header, "options.portable") == "on";
}

Cause cause_in_cpu(bool has_portable) {
  if (has_portable) {
    return {"hardware",
            "Code that `portable` does not cover, and that differs between these CPUs: another "
            "library, torch.compile, long double, or kernels of your own that ask the CPU."};
  }
  return {"hardware",
          "Maths libraries choose their kernels by the kind of CPU. Set `portable`: in dist_init() "
          "or init(), with distinit exec --portable, or with distinit check --portable."};
}

}  // namespace distinit::cli
