#include "gradients/arrivals.hpp"

#include <algorithm>

#include "audit/hasher.hpp"

namespace distinit::detail {
namespace {

Fingerprint fingerprint_of_gradient(std::span<const std::byte> values) {
  Hasher hasher;
  hasher.add(values);
  return hasher.result();
}

}  // namespace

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

void Arrivals::remember(std::size_t index, std::span<const std::byte> values) {
  gradients_[index].sent = fingerprint_of_gradient(values);
}

void Arrivals::check(std::size_t index, std::span<const std::byte> values) {
  Gradient& gradient = gradients_[index];
  if (!gradient.was_sent) {
    // A leaf without any backward pass says nothing of the order.
    if (last_turn_ > 0) gradient.turn = changed - 1;
  } else if (gradient.sent != fingerprint_of_gradient(values)) {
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
