#pragma once

#include <cstdint>
#include <distinit/tensor_view.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "audit/record.hpp"
#include "collective/channel.hpp"

namespace distinit::detail {

/// Where the ranks of one run were found to hold different tensors.
struct Divergence {
  std::int64_t step = 0;
  std::string tensor{};
  /// The ranks outside the largest group that agrees; all ranks if two groups tie.
  std::vector<int> ranks{};
  /// The first element that differs, unless it is the name, type or shape that does.
  std::optional<std::uint64_t> element{};
  std::string message{};

  /// The `divergence` line of a trace.
  [[nodiscard]] std::string json() const;
};

/// What ranks compare of a tensor, as one line.
[[nodiscard]] std::string identity_of(const Record& record);

/// Collective. Finds the first tensor and element in which the ranks differ, once their
/// fingerprints have been found to. Only rank 0 gets the whole result. No rank needs more than a
/// few MiB for it.
[[nodiscard]] Divergence locate_divergence(Channel& channel, std::int64_t step,
                                           std::span<const Record> records,
                                           std::span<const TensorView> tensors);

}  // namespace distinit::detail
