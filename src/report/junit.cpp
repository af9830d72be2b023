// The report as JUnit XML for a CI server, with one test case for each run.

#include <fmt/format.h>

#include <algorithm>

#include "report/escape.hpp"
#include "report/findings.hpp"

namespace distinit::cli {
namespace {

/// JUnit's element for how a test case ended.
std::string_view element_for(const Run& run) {
  if (run.verdict == Verdict::not_run) return "skipped";
  if (passes(run.verdict)) return "system-out";
  return exit_status_for(run.verdict) == exit_found_problem ? "failure" : "error";
}

std::string test_case(const Report& report, const Run& run) {
  std::string details = brief_of(run) + "\n";
  for (const Finding& finding : findings_of(report, run)) {
    details += fmt::format("{}: {}\n", finding.label, finding.text);
  }
  if (&run == &report.runs.front()) {
    for (const Note& note : report.notes) details += fmt::format("Note: {}\n", note.text);
  }
  std::string attributes;
  if (!passes(run.verdict)) {
    attributes =
        fmt::format(R"( message="{}: {}")", words_for(run.verdict), as_markup(brief_of(run)));
    if (run.verdict != Verdict::not_run)
      attributes += fmt::format(R"( type="{}")", key_for(run.verdict));
  }
  return fmt::format(R"(    <testcase classname="distinit.{0}" name="{1}" time="{2:.3f}">
      <{3}{4}>{5}</{3}>
    </testcase>
)",
                     report.command, as_markup(run.name), run.seconds.value_or(0), element_for(run),
                     attributes, as_markup(details));
}

}  // namespace

std::string junit_report(const Report& report) {
  std::string cases;
  double seconds = 0;
  for (const Run& run : report.runs) {
    cases += test_case(report, run);
    seconds += run.seconds.value_or(0);
  }
  const auto count = [&](std::string_view element) {
    return std::ranges::count(report.runs, element, element_for);
  };
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="distinit {}" tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}">
{}  </testsuite>
</testsuites>
)",
                     report.command, report.runs.size(), count("failure"), count("error"),
                     count("skipped"), seconds, cases);
}

}  // namespace distinit::cli
