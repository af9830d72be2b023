// Wakes the Python threads that have something to do once an operation has finished.
//
// A completion callback runs under the job's lock, and perhaps after the interpreter has ended. So
// it runs no Python code. It only counts a wake-up, and `_continuations.py` does the rest.

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "collective/channel.hpp"
#include "python/work.hpp"
#include "support/immortal.hpp"

namespace distinit::python {
namespace {

using detail::Clock;

struct Wakeups {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<std::uint64_t> count = 0;
};

void wake() {
  auto& wakeups = detail::immortal<Wakeups>();
  const std::scoped_lock lock(wakeups.mutex);
  ++wakeups.count;
  wakeups.changed.notify_all();
}

/// Returns once the count is no longer `seen`, or after `seconds`. Given a group of the job, the
/// thread advances the job's operations meanwhile. Otherwise it sleeps.
void wait_for_wakeup(std::uint64_t seen, double seconds, const Group* group) {
  auto& wakeups = detail::immortal<Wakeups>();
  const auto end = Clock::now() + std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  const auto is_over = [&] { return wakeups.count != seen || Clock::now() >= end; };
  if (group != nullptr && detail::channel_of(*group).progress().wait_for_callbacks(is_over)) return;
  std::unique_lock lock(wakeups.mutex);
  wakeups.changed.wait_until(lock, end, is_over);
}

}  // namespace

void bind_wakeups(nb::module_& module) {
  module.def("wake", wake);
  module.def("wake_when_done", [](PendingWork& work) { work.when_done(wake); });
  module.def("wakeup_count", [] { return detail::immortal<Wakeups>().count.load(); });
  module.def("wait_for_wakeup", wait_for_wakeup, nb::arg("seen"), nb::arg("seconds"),
             nb::arg("group").none(), WithoutGil());
}

}  // namespace distinit::python
