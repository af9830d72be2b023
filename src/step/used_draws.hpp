#pragma once

#include <cstdint>
#include <distinit/detail/step_driver.hpp>
#include <map>
#include <string>

namespace distinit::detail {

/// Refuses a step that would draw the random numbers of an earlier step, and so repeat its dropout
/// masks. It remembers all steps of its own driver. It also sees the latest step that any driver on
/// this rank has seeded, which catches two passes with one step number, such as those of a GAN.
class UsedDraws {
 public:
  UsedDraws(Group group, int micro_batches)
      : group_(std::move(group)), micro_batches_(micro_batches) {}

  void require_unused(const DrawPosition& draws, std::int64_t step) const;
  /// Records a finished step. A step that was left early is not recorded, so it may be run again.
  void note(const DrawPosition& draws);

 private:
  Group group_;
  int micro_batches_;
  /// The used indices of each sequence, as ranges of consecutive ones. A range maps its first index
  /// to its last.
  std::map<std::string, std::map<std::int64_t, std::int64_t>> used_ranges_;
};

}  // namespace distinit::detail
