// The notes that say what a passing comparison could not have detected.

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "options/values.hpp"
#include "report/report.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// The run's PYTHONHASHSEED, or "unset". Empty unless the program was Python.
std::string hash_seed_in(const TraceHeader& header) {
  const bool is_python = header.setting("libraries.program").starts_with("python");
  return is_python ? header.setting("variables.PYTHONHASHSEED") : "";
}

/// Guesses PYTHONHASHSEED from the command, for a run without a trace. If the variable is unset,
/// `distinit exec` and a deterministic `init()` set it to 0.
std::string hash_seed_of_command(const std::vector<std::string>& words,
                                 const detail::Environment& environment) {
  bool uses_exec = false;
  bool uses_python = false;
  std::string previous;
  for (const std::string& word : words) {
    const std::string name = std::filesystem::path(word).filename();
    uses_exec = uses_exec || (previous == "distinit" && word == "exec");
    uses_python = uses_python || name.starts_with("python") || name.ends_with(".py");
    previous = name;
  }
  if (!uses_python) return {};
  const auto deterministic = detail::variable(environment, "DISTINIT_DETERMINISTIC").value_or("");
  const bool is_pinned = uses_exec || detail::parse_switch(deterministic) == true;
  return detail::variable(environment, "PYTHONHASHSEED").value_or(is_pinned ? "0" : "");
}

std::optional<std::uint32_t> pinned_hash_seed(const Report& report,
                                              const detail::Environment& environment) {
  const auto seed_of = [&](const Run& run) {
    return run.trace && !run.trace->is_empty() ? hash_seed_in(run.trace->header)
                                               : hash_seed_of_command(report.program, environment);
  };
  const std::string seed = seed_of(report.runs.front());
  if (std::ranges::any_of(report.runs, [&](const Run& run) { return seed_of(run) != seed; }))
    return {};
  return detail::parse_number<std::uint32_t>(seed);
}

bool is_emulated(const Run& run) { return !run.cpu.empty() && run.cpu != "native"; }

}  // namespace

void add_notes(Report& report, const detail::Environment& environment) {
  if (!passes(report.verdict())) return;
  if (const auto seed = pinned_hash_seed(report, environment)) {
    report.notes.push_back(
        {"hash_seed",
         fmt::format("All runs had Python's hash seed pinned (PYTHONHASHSEED={}). That hides any "
                     "dependence on the order of a set of strings, as in enumerate(set(names)), "
                     "which changes wherever the seed is another or is not pinned. Sort such sets.",
                     *seed)});
  }
  if (std::ranges::any_of(report.runs, is_emulated)) {
    report.notes.push_back(
        {"emulated_command",
         "Only the command and its forks are emulated. A program that it starts, such as a worker "
         "of the start methods spawn and forkserver, runs on the real CPU."});
  }
  std::error_code error;
  if (report.command == "diff" && equivalent(TraceReader::file_at(report.program[0]),
                                             TraceReader::file_at(report.program[1]), error)) {
    report.notes.push_back({"same_file",
                            "Both paths name one file, so it was compared with itself. Earlier "
                            "traces of a folder are trace.jsonl.1, trace.jsonl.2 and so on."});
  }
}

}  // namespace distinit::cli
