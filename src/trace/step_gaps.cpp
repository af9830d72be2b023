#include "trace/step_gaps.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// A gap that grows by this factor in one step is not rounding.
constexpr double sudden_growth = 100;
/// Adam turns the rounding in a gradient that should be zero into an update of full size. So the
/// gap between weights may be this many times the limit for gradients.
constexpr double room_for_weights = 100;
constexpr double largest_relative_gap = 2;

/// `std::hypot` would need glibc 2.35, which is newer than the wheel's. The squares of doubles
/// cannot overflow a `long double`.
double hypotenuse(long double first, long double second) {
  return static_cast<double>(std::sqrt((first * first) + (second * second)));
}

bool has_finite_sketch(const TracedTensor& tensor) {
  return std::isfinite(std::accumulate(tensor.sketch.begin(), tensor.sketch.end(), 0.0));
}

/// The norm of all finite tensors together.
double norm_of(const TracedTensors& tensors) {
  double total = 0;
  for (const TracedTensor& tensor : tensors) {
    if (tensor.sketch.empty() || !has_finite_sketch(tensor)) continue;
    double norm_of_sums = 0;
    for (const double sum : std::span(tensor.sketch).subspan(1))
      norm_of_sums = hypotenuse(norm_of_sums, sum);
    total = hypotenuse(total, std::max(tensor.sketch.front(), norm_of_sums));
  }
  return total;
}

/// The distance between `factor` times the expected tensor and the found one.
double distance_of(const TensorPair& pair, double factor = 1) {
  // DDP gives an unused parameter zeros, where a single process gives it no gradient.
  std::vector<double> expected =
      pair.expected != nullptr ? pair.expected->sketch : std::vector<double>();
  std::vector<double> found = pair.found != nullptr ? pair.found->sketch : std::vector<double>();
  expected.resize(std::max(expected.size(), found.size()));
  found.resize(expected.size());
  double distance = 0;
  for (std::size_t i = 0; i < expected.size(); ++i)
    distance = hypotenuse(distance, factor * expected[i] - found[i]);
  return std::isnan(distance) ? std::numeric_limits<double>::infinity() : distance;
}

double distance_of(const TracedTensors& expected, const TracedTensors& found, double factor = 1) {
  double total = 0;
  for (const TensorPair& pair : paired_by_name(expected, found))
    total = hypotenuse(total, distance_of(pair, factor));
  return total;
}

double relative_gap(const RankPair& ranks, Role role) {
  const double norm = std::max(norm_of(ranks.expected[role]), norm_of(ranks.found[role]));
  const double distance = distance_of(ranks.expected[role], ranks.found[role]);
  return std::min(norm > 0 ? distance / norm : distance, largest_relative_gap);
}

double needed_tolerance(const StepGap& gap) {
  return std::max(gap.gradients, gap.weights / room_for_weights);
}

std::string furthest_tensor(const RankPair& ranks, Role role) {
  const std::vector<TensorPair> pairs = paired_by_name(ranks.expected[role], ranks.found[role]);
  const auto furthest =
      std::ranges::max_element(pairs, {}, [](const TensorPair& pair) { return distance_of(pair); });
  return std::string(furthest == pairs.end() ? prefix_of(role) : furthest->name);
}

/// Returns a cause if the ranks of one run disagree on a gradient that rank 0 has.
std::optional<Cause> unsummed_gradient(const TracedStep& ranks) {
  constexpr std::size_t most_names = 4;
  const TracedTensors& gradients = ranks.front()[Role::gradients];
  std::set<std::string> names;
  for (const RankStep& rank : ranks) {
    for (const TensorPair& pair : paired_by_name(gradients, rank[Role::gradients])) {
      if (pair.expected != nullptr && pair.differs())
        names.insert(detail::in_quotes(pair.name.substr(prefix_of(Role::gradients).size())));
    }
  }
  if (names.empty()) return std::nullopt;
  if (names.size() == gradients.size()) return cause_of("unsummed_gradient", "any parameter");
  while (names.size() > most_names) names.erase(std::prev(names.end()));
  return cause_of("unsummed_gradient", fmt::to_string(fmt::join(names, ", ")));
}

/// Returns a cause if the ranks of the two runs, taken together, trained on different samples.
std::optional<Cause> other_samples(const TracedStep& expected, const TracedStep& found) {
  std::array<std::map<std::uint32_t, int>, 2> counts;
  std::array<std::size_t, 2> totals{};
  for (const std::size_t run : {0, 1}) {
    for (const RankStep& rank : run == 0 ? expected : found) {
      for (const std::uint32_t digest : rank.sample_digests) ++counts[run][digest];
      totals[run] += rank.sample_digests.size();
    }
  }
  if (counts[0] == counts[1]) return std::nullopt;
  const auto repeated = std::ranges::count_if(counts[1], [&](const auto& entry) {
    return entry.second > std::max(counts[0][entry.first], 1);
  });
  return repeated > 0 ? cause_of("repeated_sample", repeated)
                      : cause_of("other_samples", totals[1], totals[0]);
}

}  // namespace

void GapMeter::add(std::int64_t step, const TracedStep& expected, const TracedStep& found) {
  // The pair of ranks that is furthest apart stands for the step.
  const std::vector<RankPair> pairs = paired_ranks(expected, found);
  const RankPair* worst = nullptr;
  StepGap worst_gap;
  for (const RankPair& pair : pairs) {
    if (pair.expected.has_stepped != pair.found.has_stepped) {
      if (!breach_)
        breach_ = {{step, {}, end_of_one_run}, cause_of("fewer_steps_between_layouts", step)};
      return;
    }
    if (!pair.found.has_stepped) continue;
    const StepGap gap{step, relative_gap(pair, Role::gradients), relative_gap(pair, Role::weights)};
    if (worst != nullptr && needed_tolerance(gap) <= needed_tolerance(worst_gap)) continue;
    worst = &pair;
    worst_gap = gap;
  }
  if (worst == nullptr) return;

  if (!breach_) {
    // With equal numbers of ranks, each rank may hold tensors of its own.
    const bool same_ranks = expected.size() == found.size();
    std::optional<Cause> cause = same_ranks ? std::nullopt : unsummed_gradient(found);
    if (!cause && !same_ranks) cause = unsummed_gradient(expected);
    const Role role = cause || worst_gap.gradients > limit_ ? Role::gradients : Role::weights;
    for (const RankPair& pair : pairs) {
      if (!cause) cause = other_start(pair);
    }
    if (!cause && needed_tolerance(worst_gap) > limit_)
      cause = diagnose(expected, found, worst_gap.gradients);
    if (cause) breach_ = {{step, {}, furthest_tensor(*worst, role)}, *cause};
  }
  gaps_.push_back(worst_gap);
}

/// Returns a cause if the step starts from different initial weights or learning rates.
std::optional<Cause> GapMeter::other_start(const RankPair& ranks) const {
  if (relative_gap(ranks, Role::initial_weights) > limit_) return cause_of("initial_weights");
  const auto& [rank, expected, found] = ranks;
  const std::size_t groups = std::min(expected.learning_rates.size(), found.learning_rates.size());
  for (std::size_t group = 0; group < groups; ++group) {
    const double one = expected.learning_rates[group];
    const double other = found.learning_rates[group];
    const bool is_close =
        std::abs(one - other) <= limit_ * std::max(std::abs(one), std::abs(other));
    if (!is_close) return cause_of("learning_rate", other, one);
  }
  return std::nullopt;
}

/// Explains a step that exceeds the limit. `gap` is the gap between its gradients.
Cause GapMeter::diagnose(const TracedStep& expected, const TracedStep& found, double gap) const {
  for (const TracedStep* run : {&expected, &found}) {
    if (!std::ranges::all_of(run->front()[Role::weights], has_finite_sketch))
      return cause_of("not_finite");
  }
  if (gap <= limit_) return cause_of("other_update");

  // A wrong loss scale leaves almost no gap once it has been divided out.
  const TracedTensors& one = expected.front()[Role::gradients];
  const TracedTensors& other = found.front()[Role::gradients];
  if (norm_of(one) > 0) {
    const double factor = norm_of(other) / norm_of(one);
    if (distance_of(one, other, factor) <= std::max(limit_, gap / sudden_growth) * norm_of(other))
      return cause_of("loss_scale", factor);
  }

  const std::optional<Cause> samples = other_samples(expected, found);
  if (samples && samples->kind == "repeated_sample") return *samples;
  const double earlier = largest_gradient_gap(gaps_);
  if (gap < sudden_growth * earlier) return cause_of("grown_rounding", earlier);
  return samples.value_or(cause_of("other_gradients"));
}

}  // namespace distinit::cli
