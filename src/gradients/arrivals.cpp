#include "gradients/arrivals.hpp"

#include <algorithm>

namespace distinit::detail {

void Arrivals::begin_step() {
  last_turn_ = 0;
  for (Gradient& gradient : gradients_) {
    gradient.writes = 0;
    gradient.turn = 0;
    gradient.was_sent = false;
  }
}

bool Arrivals::arrive(std::size_t index) {
  Gradient& gradient = gradients_[index];
  if (++gradient.writes != gradient.usual_writes || gradient.is_edited) return false;
  gradient.was_sent = true;
  gradient.turn = ++last_turn_;
  return true;
}

void Arrivals::check(std::size_t index, bool has_changed) {
  Gradient& gradient = gradients_[index];
  if (!gradient.was_sent) {
    // A leaf without any backward pass says nothing of the order.
    if (last_turn_ > 0) gradient.turn = changed - 1;
  } else if (has_changed) {
    gradient.turn = changed;
    gradient.is_edited = gradient.writes == gradient.usual_writes;
  }
  gradient.usual_writes = std::max(gradient.usual_writes, gradient.writes);
}

std::vector<std::uint32_t> Arrivals::turns() const {
  std::vector<std::uint32_t> turns(gradients_.size());
  std::ranges::transform(gradients_, turns.begin(), &Gradient::turn);
  return turns;
}

}  // namespace distinit::detail
