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
  /// The ranks outside the largest set that agrees; all ranks if two sets tie.
  std::vector<int> ranks{};
  /// The first element that differs, unless it is the name, type or shape that does.
  std::optional<std::uint64_t> element{};
  std::string message{};

  /// The `divergence` line of a trace.
  [[nodiscard]] std::string json() const;
};

/// What ranks compare of a tensor, as one line.
[[nodiscard]] std::string identity_of(const Record& record);

/// Collective. Call it when the ranks' fingerprints differ. It finds the first tensor and element
/// that differ. Only rank 0 gets the whole result. The tensor travels in pieces of 1 MiB.
[[nodiscard]] Divergence locate_divergence(Channel& channel, std::int64_t step,
                                           std::span<const Record> records,
                                           std::span<const TensorView> tensors);

}  // namespace distinit::detail
