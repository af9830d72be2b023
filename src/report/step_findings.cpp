#include "report/step_findings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/text.hpp"

namespace distinit::cli {
namespace {

std::string name_of(const StepPlace& place) {
  return fmt::format("step {}, {}{}", place.step, detail::in_quotes(place.tensor),
                     place.rank ? fmt::format(" (rank {})", *place.rank) : "");
}

Finding finding_at(std::string_view label, const std::string& heading, const SourceLine& line) {
  return {label, fmt::format("{}{}\n    {}", heading, line.name(), line.text()), &line};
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

}  // namespace

std::string brief_of(const StepComparison& comparison) {
  if (!comparison.first || comparison.is_tolerated) return {};
  if (const auto& origin = comparison.origin; origin && origin->place) {
    return fmt::format("step {}, rank {}, {} at {}", origin->step, origin->rank,
                       origin->operator_name, origin->place->name());
  }
  return comparison.breach ? "past the tolerance at " + name_of(*comparison.breach)
                           : "first at " + name_of(*comparison.first);
}

std::vector<Finding> findings_of(const StepComparison& comparison) {
  if (!comparison.first) return {};
  std::vector<Finding> findings{{"First difference", name_of(*comparison.first)}};
  if (comparison.breach) findings.push_back({"Past tolerance", name_of(*comparison.breach)});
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

}  // namespace distinit::cli
