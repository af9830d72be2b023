#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "plan/plan.hpp"

namespace distinit::detail {

/// The launcher has bound a rank to one core of a machine with many to spare.
struct NarrowBinding {
  std::size_t machine_cores;
  std::string_view remedy;

  [[nodiscard]] std::string warning() const;
};

[[nodiscard]] std::optional<NarrowBinding> narrow_binding(const RankFacts& rank,
                                                          std::size_t ranks_on_host);

/// Fills each plan's `threads` from its `cpus`, and adds to its findings.
void plan_threads(std::span<const RankFacts> ranks, std::span<const Options> options,
                  std::span<RankPlan> plans);

}  // namespace distinit::detail
