#pragma once

#include <distinit/context.hpp>
#include <distinit/fingerprint.hpp>
#include <optional>

#include "settings.hpp"

namespace trainer {

/// The same on every rank.
struct Result {
  /// Of the last step, if any was left to take.
  std::optional<double> training_loss;
  double validation_loss = 0;
  distinit::Fingerprint weights;
  /// Set if a signal has ended the run early. The rest is then unfinished.
  std::optional<std::int64_t> stopped_after;
};

/// Collective. One whole run, from reading the text to the last checkpoint.
[[nodiscard]] Result train(const distinit::Context& dist, const Settings& settings);

}  // namespace trainer
