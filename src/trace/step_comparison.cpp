#include "trace/step_comparison.hpp"

#include <algorithm>

#include "support/text.hpp"
#include "trace/causes.hpp"
#include "trace/step_gaps.hpp"

namespace distinit::cli {
namespace {

/// Without `--tolerance`, a gap up to this size is reported as rounding.
constexpr double usual_rounding = 1e-4;

std::uint64_t digest_or_zero(const TracedTensor* tensor) {
  return tensor != nullptr ? tensor->digest : 0;
}

/// Returns a comparison that describes the first tensor of the step that differs, if one does.
StepComparison first_difference_in(std::int64_t step, const TracedStep& expected,
                                   const TracedStep& found) {
  std::optional<int> shorter_rank;
  for (const Role role : {Role::batch, Role::initial_weights, Role::gradients, Role::weights}) {
    if (role == Role::batch && expected.size() != found.size()) continue;
    for (const auto& [rank, one, other] : paired_ranks(expected, found)) {
      if (one.has_stepped != other.has_stepped) {
        shorter_rank = shorter_rank.value_or(rank);
        continue;
      }
      for (const TensorPair& pair : paired_by_name(one[role], other[role])) {
        // A thread that reads ahead may take a batch during either of two steps.
        const bool is_read_ahead =
            role == Role::batch && (pair.expected == nullptr || pair.found == nullptr);
        if (!pair.differs() || is_read_ahead) continue;
        StepComparison result{
            .first = StepPlace{step, rank, std::string(pair.name)},
            .first_digests = {digest_or_zero(pair.expected), digest_or_zero(pair.found)},
            .window = Window{step}};
        std::ranges::sort(result.first_digests);
        // A batch has a name such as "batch 3 of loader pass 0".
        if (role == Role::batch)
          result.window->batch =
              detail::parse_number<std::int64_t>(detail::split(pair.name, ' ')[1]);
        return result;
      }
    }
  }
  if (!shorter_rank) return {};
  return {.first = StepPlace{step, shorter_rank, end_of_one_run},
          .cause = cause_of("fewer_steps", step)};
}

void add_gaps(StepComparison& result, const GapMeter& meter, bool has_tolerance, bool same_ranks) {
  result.gaps = meter.gaps();
  const std::optional<GapMeter::Breach>& breach = meter.breach();
  result.is_tolerated = has_tolerance && !breach;
  if (has_tolerance && breach) result.breach = breach->place;
  // On equal numbers of ranks, the origin gives the cause.
  if (same_ranks || result.is_tolerated) return;
  result.cause = breach ? breach->cause : cause_of("rounding");
}

std::int64_t next_step_of(const TraceReader& trace) {
  return trace.at_end() ? INT64_MAX : trace.position().step;
}

}  // namespace

double largest_gradient_gap(const std::vector<StepGap>& gaps) {
  double largest = 0;
  for (const StepGap& gap : gaps) largest = std::max(largest, gap.gradients);
  return largest;
}

StepComparison compare_steps(TraceReader& expected, TraceReader& found,
                             std::optional<double> tolerance) {
  const TraceHeader& expected_header = expected.summary().header;
  const TraceHeader& found_header = found.summary().header;
  const bool has_sketches = expected_header.has_sketches && found_header.has_sketches;
  StepComparison result;
  GapMeter meter(tolerance.value_or(usual_rounding));
  while (!expected.at_end() || !found.at_end()) {
    const std::int64_t step = std::min(next_step_of(expected), next_step_of(found));
    const TracedStep expected_step = read_step(expected, step);
    const TracedStep found_step = read_step(found, step);
    if (!result.first) result = first_difference_in(step, expected_step, found_step);
    if (has_sketches) meter.add(step, expected_step, found_step);
  }
  if (!result.first) return result;

  if (has_sketches)
    add_gaps(result, meter, tolerance.has_value(), expected_header.ranks == found_header.ranks);
  if (result.is_tolerated) return result;
  for (const TraceReader* trace : {&expected, &found}) {
    const std::optional<Origin>& origin = trace->summary().origin;
    if (!origin || origin->first_digests != result.first_digests) continue;
    result.origin = origin;
    result.cause = origin->cause;
  }
  if (expected_header.setting("hardware.cpu") != found_header.setting("hardware.cpu"))
    result.cause = cause_in_cpu(is_portable(expected_header) && is_portable(found_header));
  return result;
}

}  // namespace distinit::cli
