#include "gradients/arrival_tracker.hpp"

#include <algorithm>

namespace distinit::detail {

void ArrivalTracker::begin_step() {
  last_position_ = 0;
  for (Gradient& gradient : gradients_) {
    gradient.writes = 0;
    gradient.position = 0;
    gradient.was_sent = false;
  }
}

bool ArrivalTracker::arrive(std::size_t index) {
  Gradient& gradient = gradients_[index];
  if (++gradient.writes != gradient.usual_writes || gradient.is_edited) return false;
  gradient.was_sent = true;
  gradient.position = ++last_position_;
  return true;
}

void ArrivalTracker::learn(std::size_t index, bool has_changed) {
  Gradient& gradient = gradients_[index];
  if (!gradient.was_sent) {
    // A micro-batch without any backward pass tells us nothing about the order.
    if (last_position_ > 0) gradient.position = never_arrived;
  } else if (has_changed) {
    gradient.position = changed;
    gradient.is_edited = gradient.writes == gradient.usual_writes;
  }
  gradient.usual_writes = std::max(gradient.usual_writes, gradient.writes);
}

std::vector<std::uint32_t> ArrivalTracker::positions() const {
  std::vector<std::uint32_t> positions(gradients_.size());
  std::ranges::transform(gradients_, positions.begin(), &Gradient::position);
  return positions;
}

}  // namespace distinit::detail
