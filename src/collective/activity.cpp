#include "collective/activity.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "collective/queue.hpp"
#include "support/text.hpp"

namespace distinit::detail {

Activity::Activity() {
  // Reserve room in the strings, so that recording a call allocates nothing.
  const std::string room(128, ' ');
  for (Entry& entry : entries_) {
    entry.call.assign({.kind = room, .label = room, .arguments = room});
    entry.group = room;
  }
}

void Activity::note_call(const Queue& queue) {
  note_poll();
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[calls_++ % entries_.size()];
  entry.call.assign(queue.call.get());
  entry.group.assign(queue.members->is_world() ? std::string_view() : queue.members->name);
  entry.sequence = queue.sequence;
  entry.is_message = queue.peer >= 0;
}

void Activity::note_wait(Clock::duration time, std::uint64_t id) {
  note_poll();
  if (time == Clock::duration::zero()) return;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(latest_id_, id) != id || id == 0) {
    Clock::duration& shortest = *std::ranges::min_element(longest_waits_);
    shortest = std::max(shortest, std::exchange(latest_wait_, {}));
  }
  latest_wait_ += time;
  waited_ += time;
}

void Activity::note_caller() {
  thread_local const pid_t thread_id = gettid();
  caller_.store(thread_id, relaxed);
  caller_handle_.store(pthread_self(), relaxed);
}

std::vector<std::string> Activity::last_calls() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> lines;
  for (std::uint64_t i = calls_ - std::min<std::uint64_t>(calls_, entries_.size()); i < calls_;
       ++i) {
    const Entry& entry = entries_[i % entries_.size()];
    lines.push_back(fmt::format(
        "{} {}{}: {}", entry.is_message ? "message" : "collective", entry.sequence,
        entry.group.empty() ? "" : " in " + in_quotes(entry.group), entry.call.get().describe()));
  }
  return lines;
}

Waits Activity::take_waits() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  const auto longest = std::exchange(longest_waits_, {});
  const Clock::duration waited = std::exchange(waited_, {});
  return {.period = now - std::exchange(period_start_, now),
          .waited = waited,
          .waited_regularly =
              waited - std::reduce(longest.begin(), longest.end(), std::exchange(latest_wait_, {})),
          .share = share_.load(relaxed)};
}

}  // namespace distinit::detail
