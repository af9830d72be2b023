#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "report/steps.hpp"
#include "trace/causes.hpp"
#include "trace/compare.hpp"

namespace distinit::cli {

/// A report's verdict is that of its run which comes last in this list.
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

/// A file that a run wrote, beside the first run's.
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
  /// For a file of tensors whose bytes differ, as they may for the same values.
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
  /// "native" or an emulated one, for `check`.
  std::string cpu{};
  std::optional<double> seconds{};
  /// Why it failed to run, and the last that it printed.
  std::string failure{};
  std::string log_tail{};
  std::optional<TraceSummary> trace{};
  /// The audited jobs that it started, and the one that `trace` is from, counted from 1. That is
  /// the first job that differs, or else the last.
  std::size_t jobs = 0;
  std::size_t job = 0;
  // The remaining fields compare it with the report's first run.
  std::optional<Comparison> comparison{};
  std::optional<StepComparison> steps{};
  std::vector<OutputComparison> outputs{};
  std::vector<Cause> causes{};

  /// The first output that fails, or else that differs, or else the first. Null if there is none.
  [[nodiscard]] const OutputComparison* worst_output() const;
};

/// Something that a verdict of "identical" does not cover.
struct Note {
  /// For scripts: "hash_seed", "same_file" or "emulated_command".
  std::string_view kind;
  std::string text;
};

struct Report {
  /// "check" or "diff".
  std::string_view command;
  std::vector<std::string> program{};
  /// The first is the reference for the others.
  std::vector<Run> runs{};
  /// Where traces and logs were kept, if they were.
  std::string kept_in{};
  std::vector<Note> notes{};

  [[nodiscard]] Verdict verdict() const;
};

// The four forms of a report.
[[nodiscard]] std::string terminal_report(const Report& report, bool coloured);
[[nodiscard]] std::string json_report(const Report& report);
[[nodiscard]] std::string junit_report(const Report& report);
[[nodiscard]] std::string html_report(const Report& report);

}  // namespace distinit::cli
