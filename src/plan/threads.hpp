#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "plan/plan.hpp"

namespace distinit::detail {

/// A rank that the launcher has bound to one core, although the machine has many to spare. Some
/// launchers do so by default, and the rank then gets a single thread.
struct NarrowBinding {
  std::size_t machine_cores;
  std::string_view remedy;

  [[nodiscard]] std::string warning() const;
};

[[nodiscard]] std::optional<NarrowBinding> narrow_binding(const RankFacts& rank,
                                                          std::size_t ranks_on_host);

/// Chooses each rank's thread counts from the CPUs in its plan. The arguments are indexed alike.
void plan_threads(std::span<const RankFacts> ranks, std::span<const Options> options,
                  std::span<RankPlan> plans);

}  // namespace distinit::detail
