#pragma once

#include <optional>
#include <vector>

#include "trace/step_comparison.hpp"
#include "trace/traced_step.hpp"

namespace distinit::cli {

/// Measures how far two runs of a PyTorch script are apart, and tells rounding from a mistake.
///
/// It works on sketches. A tensor's sketch is its norm, followed by up to 31 sums of its elements,
/// and two sketches are about as far apart as their tensors. A gap is taken over the whole model,
/// because a single gradient that should be zero holds nothing but rounding.
class GapMeter {
 public:
  /// The first step at which the runs are further apart than the limit allows, and why.
  struct Breach {
    StepPlace place;
    Cause cause;
  };

  /// `limit` is the largest relative gap between gradients that counts as rounding.
  explicit GapMeter(double limit) : limit_(limit) {}

  /// Takes the steps in their order.
  void add(std::int64_t step, const TracedStep& expected, const TracedStep& found);

  [[nodiscard]] const std::vector<StepGap>& gaps() const { return gaps_; }
  [[nodiscard]] const std::optional<Breach>& breach() const { return breach_; }

 private:
  [[nodiscard]] std::optional<Cause> other_start(const RankPair& ranks) const;
  [[nodiscard]] Cause diagnose(const TracedStep& expected, const TracedStep& found,
                               double gap) const;

  double limit_;
  std::vector<StepGap> gaps_;
  std::optional<Breach> breach_;
};

}  // namespace distinit::cli
