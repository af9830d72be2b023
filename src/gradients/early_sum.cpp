#include "gradients/early_sum.hpp"

#include <list>
#include <mutex>

#include "collective/job.hpp"
#include "support/fork.hpp"

namespace distinit::detail {
namespace {

/// An attachment of the job: the sums that were still running when their `EarlySum` was destroyed.
struct OrphanedSums {
  struct Sum {
    std::vector<std::shared_ptr<void>> memory;
    Work work;
  };
  std::mutex mutex;
  std::list<Sum> all;
};

bool has_ended(const Work& work) { return work.operation()->is_done; }

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): job() throws only for an empty group.
EarlySum::~EarlySum() {
  if (is_child_process() || has_ended(work_)) return;
  release_all();
  auto& orphans = group_.job().attachments.get<OrphanedSums>();
  // This list outlives the lock, since releasing a framework's memory may wait for Python's GIL.
  std::list<OrphanedSums::Sum> ended;
  const std::scoped_lock lock(orphans.mutex);
  for (auto next = orphans.all.begin(); next != orphans.all.end();) {
    const auto sum = next++;
    if (has_ended(sum->work)) ended.splice(ended.end(), orphans.all, sum);
  }
  orphans.all.push_back({std::move(memory_), std::move(work_)});
}

void EarlySum::release(std::size_t amount) {
  if (released_->amount_.exchange(amount) != amount) wake();
}

void EarlySum::release_all() noexcept {
  if (!is_child_process() && !released_->is_all_.exchange(true)) wake();
}

void EarlySum::wake() {
  // Waking takes the job's lock, which the progress thread holds while it sums.
  if (released_->is_asleep_) group_.channel()->unpark();
}

Group private_copy_of(const Group& parent) {
  const bool used_groups = parent.job().uses_groups;
  Group copy = parent.split(/*color=*/0, /*key=*/parent.rank(), "GradientSum");
  parent.job().uses_groups = used_groups;
  return copy;
}

}  // namespace distinit::detail
