#include "trace/compare.hpp"

#include <utility>

namespace distinit::cli {
namespace {

void count_difference(Spread& spread, const Position& here, double gap) {
  ++spread.differing_records;
  if (!std::exchange(spread.last_step_differs, true)) ++spread.differing_steps;
  spread.last_difference = here;
  if (gap > spread.largest_gap) {
    spread.largest_gap = gap;
    spread.largest_gap_at = here;
  }
}

/// Either record may be missing.
void add_pair(Comparison& comparison, const Position& here, const Record* expected,
              const Record* found, bool past_the_end) {
  const Record& either = found != nullptr ? *found : *expected;
  const bool both = expected != nullptr && found != nullptr;
  const Severity severity = both ? severity_of(*expected, *found) : Severity::unmatched;
  ++comparison.spread.records;
  comparison.map.add(either.name, severity);
  if (severity == Severity::same) return;

  if (both && expected->name != found->name) comparison.map.add(expected->name, severity);
  const bool has_gap = both && severity != Severity::unmatched;
  count_difference(comparison.spread, here, has_gap ? gap_between(*expected, *found) : 0);
  if (comparison.first) return;
  comparison.first = {.severity = severity, .past_the_end = past_the_end, .position = here};
  if (expected != nullptr) comparison.first->expected = *expected;
  if (found != nullptr) comparison.first->found = *found;
}

}  // namespace

Comparison compare_traces(TraceReader& expected, TraceReader& found) {
  const auto is_due = [](const TraceReader& trace, const TraceReader& other) {
    return !trace.at_end() && (other.at_end() || trace.position() <= other.position());
  };
  const bool start_apart =
      !expected.at_end() && !found.at_end() && expected.position().step != found.position().step;
  Comparison comparison;
  Position last;
  while (!expected.at_end() || !found.at_end()) {
    const bool takes_expected = is_due(expected, found);
    const bool takes_found = is_due(found, expected);
    const Position here = takes_expected ? expected.position() : found.position();
    if (comparison.spread.steps == 0 || here.step != last.step || here.pass != last.pass) {
      ++comparison.spread.steps;
      comparison.spread.last_step_differs = false;
      comparison.map.begin_step(here.step);
    }
    last = here;
    add_pair(comparison, here, takes_expected ? &expected.record() : nullptr,
             takes_found ? &found.record() : nullptr, expected.at_end() || found.at_end());
    if (takes_expected) expected.advance();
    if (takes_found) found.advance();
  }
  if (start_apart) comparison.first->before_the_start = true;
  return comparison;
}

}  // namespace distinit::cli
