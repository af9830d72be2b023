#include "report/report.hpp"

#include <algorithm>
#include <array>
#include <tuple>

namespace distinit::cli {
namespace {

struct VerdictTraits {
  std::string_view words;
  std::string_view key;
  int exit_status;
};

const VerdictTraits& traits_of(Verdict verdict) {
  // In the order of `Verdict`.
  static constexpr auto all = std::to_array<VerdictTraits>({
      {"not run", "not_run", exit_unusable},
      {"identical", "identical", exit_ok},
      {"within tolerance", "within_tolerance", exit_ok},
      {"incomplete", "incomplete", exit_unusable},
      {"differs", "differs", exit_found_problem},
      {"depends on the CPU", "depends_on_cpu", exit_found_problem},
      {"depends on the layout", "depends_on_layout", exit_found_problem},
      {"does not repeat", "does_not_repeat", exit_found_problem},
      {"failed to run", "failed_to_run", exit_unusable},
      {"ranks disagree", "ranks_disagree", exit_found_problem},
  });
  return all[static_cast<std::size_t>(verdict)];
}

}  // namespace

std::string_view words_for(Verdict verdict) { return traits_of(verdict).words; }

std::string_view key_for(Verdict verdict) { return traits_of(verdict).key; }

int exit_status_for(Verdict verdict) { return traits_of(verdict).exit_status; }

bool passes(Verdict verdict) { return exit_status_for(verdict) == exit_ok; }

void Run::compare(TraceReader& expected, TraceReader& found, std::optional<double> tolerance) {
  if (found.summary().header.is_from_tracer) {
    steps = compare_steps(expected, found, tolerance);
  } else {
    comparison = compare_traces(expected, found);
  }
  trace = found.summary();
}

bool Run::trace_differs() const {
  return (comparison && comparison->first) || (steps && steps->first);
}

bool Run::trace_fails() const { return trace_differs() && !(steps && steps->is_tolerated); }

void Run::find_causes(const TraceHeader& reference) {
  if (comparison) causes = likely_causes(reference, trace->header, comparison->first);
  if (steps && steps->cause) causes = {*steps->cause};
}

const OutputComparison* Run::worst_output() const {
  const auto worst = std::ranges::max_element(outputs, {}, [](const OutputComparison& output) {
    return std::tuple(output.fails(), !output.is_undecided(), output.differs());
  });
  return worst == outputs.end() ? nullptr : &*worst;
}

const Run& Report::worst_run() const { return *std::ranges::max_element(runs, {}, &Run::verdict); }

}  // namespace distinit::cli
