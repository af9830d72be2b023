#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "report/exit_status.hpp"
#include "support/environment.hpp"
#include "trace/causes.hpp"
#include "trace/step_comparison.hpp"

namespace distinit::cli {

/// From the mildest to the worst. A report has the worst verdict of its runs.
enum class Verdict {
  not_run,
  identical,
  within_tolerance,
  incomplete,  ///< Two traces agree, but neither run finished.
  differs,
  depends_on_cpu,
  depends_on_layout,
  does_not_repeat,
  failed_to_run,
  ranks_disagree,
};

/// Such as "does not repeat".
[[nodiscard]] std::string_view words_for(Verdict verdict);
/// Such as "does_not_repeat".
[[nodiscard]] std::string_view key_for(Verdict verdict);
[[nodiscard]] int exit_status_for(Verdict verdict);
[[nodiscard]] bool passes(Verdict verdict);

/// The values in a file of tensors, compared with those in the first run's file.
struct TensorFileComparison {
  /// Why the values could not be compared. The bytes then decide, unless `is_undecided` is set.
  std::string failure{};
  bool is_undecided = false;
  std::uint64_t tensors = 0;
  std::uint64_t differing = 0;
  /// The name of the first value that differs, and a description of the difference.
  std::string name{};
  std::string text{};
  double gap = 0;
  bool is_tolerated = false;
};

/// A file that a run wrote, compared with the same file of the first run.
struct OutputComparison {
  std::string path;
  /// Such as "is missing, but was a file in the first run". Then no bytes were compared.
  std::string other_kind{};
  std::uint64_t expected_bytes = 0;
  std::uint64_t found_bytes = 0;
  /// Counted from 0; missing if the files are the same.
  std::optional<std::uint64_t> first_differing_byte{};
  /// The line of that byte, counted from 1.
  std::uint64_t line = 1;
  /// Set for a file of tensors whose bytes differ, since its values may still be the same.
  std::optional<TensorFileComparison> tensors{};

  [[nodiscard]] bool is_by_tensor() const { return tensors && tensors->failure.empty(); }
  [[nodiscard]] bool differs() const {
    if (!other_kind.empty()) return true;
    return is_by_tensor() ? tensors->differing > 0 : first_differing_byte.has_value();
  }
  [[nodiscard]] bool is_tolerated() const { return tensors && tensors->is_tolerated; }
  [[nodiscard]] bool fails() const { return differs() && !is_tolerated(); }
  [[nodiscard]] bool is_undecided() const { return tensors && tensors->is_undecided; }
};

/// One run of `check`, or one trace of `diff`.
struct Run {
  /// Such as "layout 2+1", or a trace's path.
  std::string name;
  Verdict verdict = Verdict::not_run;
  std::string layout{};
  /// "native" or the name of an emulated CPU. Empty for `diff`.
  std::string cpu{};
  std::optional<double> seconds{};
  /// Why the program failed to run, and the last lines that it printed.
  std::string failure{};
  std::string log_tail{};
  std::optional<TraceSummary> trace{};
  /// How many audited MPI jobs the run started. A script may start several, one after another.
  std::size_t jobs = 0;
  /// The job that `trace` is from, counted from 1: the first that differs, or else the last.
  std::size_t job = 0;
  // The remaining fields compare this run with the report's first run. An audit's trace gives
  // `comparison`, and a trace from `check --torch` gives `steps`.
  std::optional<Comparison> comparison{};
  std::optional<StepComparison> steps{};
  std::vector<OutputComparison> outputs{};
  std::vector<Cause> causes{};

  /// Reads both traces to their ends, and sets `trace` and one of `comparison` and `steps`.
  void compare(TraceReader& expected, TraceReader& found, std::optional<double> tolerance);
  [[nodiscard]] bool trace_differs() const;
  /// Whether the trace differs by more than the tolerance.
  [[nodiscard]] bool trace_fails() const;
  /// Sets `causes` from the comparison with the trace that has the header `reference`.
  void find_causes(const TraceHeader& reference);

  /// The first output that fails, or else that differs, or else the first. Null if there is none.
  [[nodiscard]] const OutputComparison* worst_output() const;
};

/// Something that a verdict of "identical" does not cover.
struct Note {
  /// For scripts: "hash_seed", "same_file" or "emulated_command".
  std::string_view kind;
  std::string text;
};

/// The outcome of `check` or `diff`, as plain data.
///
/// findings.hpp turns it into sentences, and the four `*_report` functions lay those out for a
/// terminal, a script, a CI server or a browser.
struct Report {
  /// "check" or "diff".
  std::string_view command;
  std::vector<std::string> program{};
  /// The first is the reference for the others.
  std::vector<Run> runs{};
  /// Where traces and logs were kept, if they were.
  std::string kept_in{};
  std::vector<Note> notes{};

  /// The first of the runs that have the worst verdict.
  [[nodiscard]] const Run& worst_run() const;
  [[nodiscard]] Verdict verdict() const { return worst_run().verdict; }
};

/// If the report passes, adds notes on what the comparison could not have detected. `environment`
/// holds the variables that the runs were started with, if they are known.
void add_notes(Report& report, const detail::Environment& environment = {});

[[nodiscard]] std::string terminal_report(const Report& report, bool coloured);
[[nodiscard]] std::string json_report(const Report& report);
[[nodiscard]] std::string junit_report(const Report& report);
[[nodiscard]] std::string html_report(const Report& report);

}  // namespace distinit::cli
