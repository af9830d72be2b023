// The report as text for a terminal: a table of the runs, their findings, and the verdict.

#include <fmt/format.h>

#include <algorithm>

#include "report/escape.hpp"
#include "report/findings.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

std::string with_colour(std::string_view text, Verdict verdict, bool coloured) {
  if (!coloured || verdict == Verdict::not_run) return std::string(text);
  return fmt::format("\x1b[1;{}m{}\x1b[0m", passes(verdict) ? 32 : 31, text);
}

std::string table_of_runs(const Report& report, bool coloured) {
  std::size_t name_width = 0;
  std::size_t result_width = 0;
  for (const Run& run : report.runs) {
    name_width = std::max(name_width, printable(run.name).size());
    result_width = std::max(result_width, result_of(report, run).size());
  }
  std::string table;
  for (const Run& run : report.runs) {
    const std::string result = fmt::format("{:{}}", result_of(report, run), result_width);
    table += fmt::format("{:{}}  {}  {}\n", printable(run.name), name_width,
                         with_colour(result, run.verdict, coloured), printable(brief_of(run)));
  }
  return table;
}

std::string findings_as_lines(const std::vector<Finding>& findings) {
  std::string lines;
  for (const Finding& finding : findings) {
    std::string_view label = finding.label;
    for (const std::string_view line : detail::split(finding.text, '\n')) {
      lines += fmt::format("  {:16}  {}\n", label, printable(line));
      label = "";
    }
  }
  return lines;
}

/// Whether the run's row in the table is enough. It is if an earlier run failed in the same way, or
/// if the first layout does not even repeat.
bool is_redundant(const Report& report, const Run& run) {
  if (report.command == "check" && run.verdict == Verdict::differs) return true;
  return (run.verdict == Verdict::depends_on_layout || run.verdict == Verdict::depends_on_cpu) &&
         std::any_of(report.runs.data(), &run, [&](const Run& earlier) {
           return brief_of(earlier) == brief_of(run) && earlier.causes == run.causes;
         });
}

}  // namespace

std::string terminal_report(const Report& report, bool coloured) {
  std::string text = table_of_runs(report, coloured);
  for (const Run& run : report.runs) {
    const std::vector<Finding> findings = findings_of(report, run);
    if (findings.empty() || is_redundant(report, run)) continue;
    text += fmt::format("\n{}\n{}", printable(run.name), findings_as_lines(findings));
  }
  for (const Note& note : report.notes) text += fmt::format("\nNote: {}\n", note.text);
  if (!report.kept_in.empty()) {
    text += fmt::format("\nTraces and logs are in {}\n", printable(report.kept_in));
  }
  return fmt::format("{}\n{}\n", text,
                     with_colour(printable(headline_of(report)), report.verdict(), coloured));
}

}  // namespace distinit::cli
