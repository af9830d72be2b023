#pragma once

#include <distinit/context.hpp>
#include <distinit/fingerprint.hpp>
#include <optional>

#include "settings.hpp"

namespace trainer {

/// The outcome of a run, which is the same on every rank.
struct Result {
  /// The loss of the last step. It is unset if a resumed run had no step left to take.
  std::optional<double> training_loss;
  double validation_loss = 0;
  distinit::Fingerprint weights;
  /// The last step taken, if a signal has ended the run early. There is then no validation loss or
  /// fingerprint.
  std::optional<std::int64_t> stopped_after;
};

/// Collective. One whole run, from reading the text to the last checkpoint.
[[nodiscard]] Result train(const distinit::Context& dist, const Settings& settings);

}  // namespace trainer
