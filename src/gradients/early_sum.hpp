#pragma once

#include <cstddef>
#include <distinit/group.hpp>
#include <distinit/work.hpp>
#include <memory>
#include <span>
#include <vector>

#include "collective/call.hpp"
#include "gradients/layout.hpp"

namespace distinit::detail {

/// A sum that is in flight while its input is still being made. It is one pipeline over the whole
/// buffer, which moves on as more of that is released, so the link does not drain between buckets.
class EarlySum {
 public:
  /// Collective.
  EarlySum(const Group& group, int leaves);
  EarlySum(const EarlySum&) = delete;
  EarlySum& operator=(const EarlySum&) = delete;
  /// Does not block. The job finishes what is in flight.
  ~EarlySum();

  /// Collective, and does not block. `memory` owns `totals` and the partials that are to come.
  void start(const Call& call, const GradientLayout& layout, std::byte* totals,
             std::vector<std::shared_ptr<void>> memory);

  /// Before any of their bytes is released.
  void set_partials(std::span<const std::byte* const> partials);
  /// Lets it read the first `bytes` of each partial.
  void release(std::size_t bytes);
  /// Lets it run to its end, on whatever the partials hold.
  void release_all() noexcept;

  /// Once all is released.
  void wait();

 private:
  struct Flight;

  Group group_;
  int leaves_;
  std::shared_ptr<Reducer> reducer_;
  std::shared_ptr<Flight> flight_;
  Work sum_;
};

}  // namespace distinit::detail
