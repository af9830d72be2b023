#pragma once

#include <cstdint>
#include <distinit/detail/step_driver.hpp>
#include <map>
#include <string>

namespace distinit::detail {

/// Refuses a step that would draw the random numbers of an earlier one, and so repeat its dropout
/// masks. It knows all steps of its own driver, and the latest step of the whole rank. The second
/// finds two passes of one step, such as those of a GAN.
class UsedDraws {
 public:
  UsedDraws(Group group, int micro_batches)
      : group_(std::move(group)), micro_batches_(micro_batches) {}

  void require_unused(const DrawPosition& draws, std::int64_t step) const;
  /// When the step has been finished. A step that was left early may be run again.
  void note(const DrawPosition& draws);

 private:
  Group group_;
  int micro_batches_;
  /// For each sequence, its runs of consecutive indices, from the first index to the last.
  std::map<std::string, std::map<std::int64_t, std::int64_t>> runs_;
};

}  // namespace distinit::detail
