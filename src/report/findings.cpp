#include "report/findings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::counted;
using detail::in_quotes;

/// Passes count from 1, and the first one is not mentioned.
std::string step_at(const Position& position) {
  return position.pass == 0 ? fmt::format("step {}", position.step)
                            : fmt::format("step {} of pass {}", position.step, position.pass + 1);
}

/// Such as "step 3, 'loss' of leaf 2 (rank 1)".
std::string place_of(const Difference& difference) {
  const Record& record = difference.either();
  std::string place = fmt::format("{}, {}", step_at(difference.position), in_quotes(record.name));
  if (record.leaf != Record::everywhere) place += fmt::format(" of leaf {}", record.leaf);
  if (difference.found && record.rank != Record::everywhere) {
    place += fmt::format(" (rank {})", record.rank);
  }
  return place;
}

std::string ending_of(const Run& run) {
  const TraceSummary& trace = *run.trace;
  return fmt::format(
      "{} {} {}", run.name, trace.finished ? "ends" : "breaks off",
      trace.records == 0 ? "before its first record" : fmt::format("at step {}", trace.last_step));
}

std::string describe_difference(const Difference& difference, const Run& reference,
                                const Run& run) {
  if (!difference.expected || !difference.found) {
    const Run& lacking = difference.found ? reference : run;
    return difference.past_the_end ? "missing: " + ending_of(lacking)
                                   : "missing in " + lacking.name;
  }
  const Record& expected = *difference.expected;
  const Record& found = *difference.found;
  if (expected.name != found.name) return "another tensor";
  if (difference.severity == Severity::unmatched) return "another type or shape";
  const double gap = gap_between(expected, found);
  const bool is_rounding = difference.severity == Severity::rounding;
  return fmt::format("{}: {}", is_rounding ? "a drift in the last bits" : "a gross difference",
                     gap == 0 ? "the statistics are equal"
                              : fmt::format("the statistics differ by {:.1e} of their size", gap));
}

std::string values_of(const Record& record) {
  const detail::Statistics& statistics = record.statistics;
  std::string text = fmt::format("{} {}, min {:.9g}, max {:.9g}, mean {:.9g}",
                                 detail::describe_form(record.dtype, record.shape),
                                 record.fingerprint.hex().substr(0, 8), statistics.min,
                                 statistics.max, statistics.mean);
  if (statistics.non_finite > 0) text += fmt::format(", {} not finite", statistics.non_finite);
  return text;
}

std::string both_values(const Difference& difference, const Run& reference, const Run& run) {
  const std::size_t width = std::max(reference.name.size(), run.name.size()) + 1;
  const bool renamed = difference.expected->name != difference.found->name;
  const auto line = [&](const Run& owner, const Record& record) {
    return fmt::format("{:{}} {}{}", owner.name + ":", width,
                       renamed ? in_quotes(record.name) + " " : "", values_of(record));
  };
  return line(reference, *difference.expected) + "\n" + line(run, *difference.found);
}

std::string spread_of(const Comparison& comparison) {
  const Spread& spread = comparison.spread;
  const StepMap& map = comparison.map;
  const auto tensors = std::ranges::count_if(map.rows(), &StepMap::Row::differs);
  std::string text =
      fmt::format("{} of {}, in {}{} and {} of {}; {}", spread.differing_records,
                  counted(spread.records, "record"), map.overflow().differs() ? "more than " : "",
                  counted(tensors, "tensor"), spread.differing_steps, counted(spread.steps, "step"),
                  spread.last_step_differs ? "it lasts to the end"
                                           : "none after " + step_at(spread.last_difference));
  if (spread.largest_gap > 0 && spread.differing_records > 1) {
    text += fmt::format("\nthe statistics differ most at {}, by {:.1e}",
                        step_at(spread.largest_gap_at), spread.largest_gap);
  }
  return text;
}

std::string output_difference(const OutputComparison& output) {
  if (!output.other_kind.empty()) return in_quotes(output.path) + " " + output.other_kind;
  if (output.is_by_tensor()) {
    const TensorFileComparison& tensors = *output.tensors;
    return fmt::format("{} differs in {}, first in {}: {}", in_quotes(output.path),
                       counted(tensors.differing, "value"), in_quotes(tensors.name), tensors.text);
  }
  std::string text = fmt::format("{} first differs at byte {} (line {})", in_quotes(output.path),
                                 *output.first_differing_byte, output.line);
  if (output.found_bytes == output.expected_bytes) return text;
  return fmt::format("{}, and has {}, not {}", text, counted(output.found_bytes, "byte"),
                     output.expected_bytes);
}

/// The worst of the outputs that differ, and how many others do.
void add_output_findings(const Run& run, std::vector<Finding>& findings) {
  const OutputComparison* const worst = run.worst_output();
  if (worst == nullptr || !worst->differs()) return;
  findings.push_back({"Output", output_difference(*worst)});
  const auto differing = std::ranges::count_if(run.outputs, &OutputComparison::differs);
  if (differing > 1) {
    findings.back().text += fmt::format("\n{} of {} files differ", differing, run.outputs.size());
  }
  if (worst->tensors && !worst->is_by_tensor() && !worst->is_undecided())
    findings.push_back({"Not by tensor", worst->tensors->failure});
}

/// Empty unless the run started several jobs.
std::string which_job(const Run& run) {
  return run.jobs > 1 ? fmt::format(", in job {} of {}", run.job, run.jobs) : "";
}

/// The ranks' disagreement ends a run, so the records that are missing after it are not worth
/// reporting.
const Difference* notable_difference(const Report& report, const Run& run) {
  if (!run.comparison || !run.comparison->first) return nullptr;
  const Difference& first = *run.comparison->first;
  for (const Run* side : {&report.runs.front(), &run}) {
    const auto& divergence = side->trace->divergence;
    if (divergence && !(first.expected && first.found) && first.either().step >= divergence->step) {
      return nullptr;
    }
  }
  return &first;
}

std::string place_of(const StepPlace& place) {
  return fmt::format("step {}, {}{}", place.step, in_quotes(place.tensor),
                     place.rank ? fmt::format(" (rank {})", *place.rank) : "");
}

/// Such as "train.py:41".
std::string place_of(const SourceLine& source) {
  std::error_code error;
  const std::string relative = std::filesystem::relative(source.file, error);
  const bool is_near = !error && !relative.empty() && !relative.starts_with("..");
  return fmt::format("{}:{}", is_near ? relative : source.file, source.line);
}

Finding finding_at(std::string_view label, const std::string& heading, const SourceLine& line) {
  return {label, fmt::format("{}{}\n    {}", heading, place_of(line), line.text()), &line};
}

/// A table of the gaps at up to eight evenly spaced steps, including the first and the last.
std::string growth_of(const std::vector<StepGap>& gaps) {
  constexpr std::size_t most_rows = 8;
  const std::size_t rows = std::min(gaps.size(), most_rows);
  std::string text = "  step  gradients    weights";
  for (std::size_t row = 0; row < rows; ++row) {
    const StepGap& gap = gaps[row * (gaps.size() - 1) / std::max<std::size_t>(rows - 1, 1)];
    text += fmt::format("\n{:6}  {:9.1e}  {:9.1e}", gap.step, gap.gradients, gap.weights);
  }
  return text;
}

/// One line that says where a run of `check --torch` diverges. Empty if the run passes.
std::string brief_of_steps(const StepComparison& comparison) {
  if (!comparison.first || comparison.is_tolerated) return {};
  if (const auto& origin = comparison.origin; origin && origin->place) {
    return fmt::format("step {}, rank {}, {} at {}", origin->step, origin->rank,
                       origin->operator_name, place_of(*origin->place));
  }
  return comparison.breach ? "past the tolerance at " + place_of(*comparison.breach)
                           : "first at " + place_of(*comparison.first);
}

std::vector<Finding> findings_of_steps(const StepComparison& comparison) {
  if (!comparison.first) return {};
  std::vector<Finding> findings{{"First difference", place_of(*comparison.first)}};
  if (comparison.breach) findings.push_back({"Past tolerance", place_of(*comparison.breach)});
  if (!comparison.gaps.empty()) findings.push_back({"Relative gap", growth_of(comparison.gaps)});
  if (!comparison.origin_failure.empty())
    findings.push_back({"No origin", comparison.origin_failure});
  if (const auto& origin = comparison.origin) {
    const std::string event =
        fmt::format("step {}, rank {}, {}", origin->step, origin->rank, origin->operator_name);
    findings.push_back(origin->place ? finding_at("Origin", event + "\n", *origin->place)
                                     : Finding{"Origin", event + ", outside your own code"});
    if (origin->source) findings.push_back(finding_at("Likely source", "", *origin->source));
    if (origin->entry) findings.push_back(finding_at("Enters PyTorch", "", *origin->entry));
  }
  return findings;
}

}  // namespace

std::string headline_of(const Report& report) {
  const Run& worst = report.worst_run();
  const std::string_view verdict = words_for(worst.verdict);
  if (worst.verdict == Verdict::identical) {
    return fmt::format("{}: {} {} the same bits ({})", verdict, report.runs.size(),
                       report.command == "diff" ? "traces hold" : "runs gave", brief_of(worst));
  }
  return fmt::format("{}: {}: {}", verdict, worst.name, brief_of(worst));
}

std::string_view result_of(const Report& report, const Run& run) {
  const bool is_reference = &run == &report.runs.front() && run.verdict == Verdict::identical;
  return is_reference ? "reference" : words_for(run.verdict);
}

std::string brief_of(const Run& run) {
  if (run.verdict == Verdict::not_run) return "there is no first run to compare it with";
  if (run.verdict == Verdict::ranks_disagree) {
    const Divergence& divergence = *run.trace->divergence;
    return fmt::format("step {}, {}, rank{} {}", divergence.step, in_quotes(divergence.tensor),
                       divergence.ranks.size() == 1 ? "" : "s",
                       detail::format_ranges(divergence.ranks));
  }
  if (!run.failure.empty()) return run.failure.substr(0, run.failure.find('\n'));
  if (run.comparison && run.comparison->first) {
    return "first at " + place_of(*run.comparison->first) + which_job(run);
  }
  if (std::string brief = run.steps ? brief_of_steps(*run.steps) : ""; !brief.empty()) return brief;
  const OutputComparison* const worst = run.worst_output();
  if (worst != nullptr && worst->fails()) return output_difference(*worst);

  std::vector<std::string> parts;
  if (run.trace && !run.trace->is_empty()) {
    parts = {counted(run.trace->compared_steps(), "step"),
             counted(run.trace->compared_records(), "record")};
    if (!run.trace->finished) parts.emplace_back("unfinished");
  }
  std::uint64_t bytes = 0;
  double gap = run.steps ? largest_gradient_gap(run.steps->gaps) : 0;
  for (const OutputComparison& output : run.outputs) {
    bytes += output.found_bytes;
    if (output.tensors) gap = std::max(gap, output.tensors->gap);
  }
  if (run.jobs > 1) parts.push_back(fmt::format("in the last of {} jobs", run.jobs));
  if (!run.outputs.empty()) parts.push_back(counted(bytes, "byte") + " of output");
  if (run.verdict == Verdict::within_tolerance)
    parts.push_back(fmt::format("largest gap {:.1e}", gap));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<Finding> findings_of(const Report& report, const Run& run) {
  const Run& reference = report.runs.front();
  std::vector<Finding> findings;
  if (!run.failure.empty()) findings.push_back({"Failure", run.failure});
  if (run.trace && run.trace->divergence) {
    findings.push_back({"Divergence", run.trace->divergence->message});
  }
  if (const Difference* first = notable_difference(report, run)) {
    findings.push_back({"First difference",
                        place_of(*first) + "\n" + describe_difference(*first, reference, run)});
    if (first->expected && first->found) {
      findings.push_back({"Values", both_values(*first, reference, run)});
    }
    findings.push_back({"Spread", spread_of(*run.comparison)});
  }
  if (run.steps) std::ranges::move(findings_of_steps(*run.steps), std::back_inserter(findings));
  add_output_findings(run, findings);
  if (run.trace && !run.trace->finished && !run.trace->divergence && run.trace->records > 0) {
    findings.push_back({"Unfinished", ending_of(run) + ": it failed, was killed, or still runs"});
  }
  // Runs that are identical to the reference do not repeat its finding.
  if (run.trace && run.trace->first_non_finite &&
      (&run == &reference || run.verdict != Verdict::identical)) {
    findings.push_back(
        {"Not finite", "the first " + describe_non_finite(*run.trace->first_non_finite)});
  }
  for (const Cause& cause : run.causes) {
    findings.push_back(
        {&cause == &run.causes.front() ? "Likely cause" : "Also possible", cause.text});
  }
  if (!run.log_tail.empty()) findings.push_back({"Last output", run.log_tail});
  return findings;
}

}  // namespace distinit::cli
