// How a collective's data moves, and how a rank waits for it.

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <limits>
#include <thread>

#include "collective/channel.hpp"
#include "support/fail.hpp"
#include "support/scoped_value.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// Tags below this one belong to the roll call and the opening exchange.
constexpr int first_lane_tag = 2;

/// A peer that is running answers within microseconds. Yielding lets one run that shares our core,
/// but may hand a whole time slice to a data loader. After that the peer is busy, and we sleep for
/// a small part of the time waited so far. MPI moves data only while it is polled, so that starts
/// later once all ranks are in the collective.
constexpr auto spinning_time = 100us;
constexpr auto yielding_time_for_ranks = 5ms;
constexpr auto yielding_time_for_data = 500ms;
constexpr auto longest_nap = 10ms;

/// The program's own transfers also move only while MPI is polled. A call that is about to return
/// should not pay for that.
constexpr auto time_before_polling = 20us;

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Channel::send(int peer, int lane, std::span<const std::byte> bytes) {
  if (!bytes.empty()) check_mpi(transfers_.send(peer, first_lane_tag + lane, bytes));
}

void Channel::receive(int peer, int lane, std::span<std::byte> bytes) {
  if (!bytes.empty()) check_mpi(transfers_.receive(peer, first_lane_tag + lane, bytes));
}

void Channel::finish_transfers() {
  if (transfers_.empty()) return;
  wait_until([this] {
    check_mpi(transfers_.test());
    return transfers_.empty();
  });
}

/// Down a binary tree, in pieces: a rank passes one on while the next comes in. MPI's own
/// broadcast could not be cancelled after a fault.
void Channel::broadcast(std::span<std::byte> bytes, int root) {
  constexpr std::size_t longest = std::size_t{2} << 20U;
  const auto piece_at = [&](std::size_t start) {
    const std::span<std::byte> rest = bytes.subspan(std::min(start, bytes.size()));
    return rest.first(std::min(longest, rest.size()));
  };
  const int place = (rank_ - root + size()) % size();
  const auto rank_at = [&](int other) { return (other + root) % size(); };

  for (std::size_t start = 0; start < bytes.size() + longest; start += longest) {
    if (place > 0) receive(rank_at((place - 1) / 2), 0, piece_at(start));
    for (const int child : {2 * place + 1, 2 * place + 2}) {
      if (start > 0 && child < size()) send(rank_at(child), 0, piece_at(start - longest));
    }
    finish_transfers();
  }
}

void Channel::broadcast(std::string& text, int root) {
  lengths_.assign(1, text.size());
  broadcast(std::as_writable_bytes(std::span(lengths_)), root);
  texts_.assign(1, rank_ == root ? text : std::string(lengths_[0], '\0'));
  broadcast(std::as_writable_bytes(std::span(texts_[0])), root);
  text = std::move(std::exchange(texts_, {})[0]);
}

std::vector<std::string> Channel::gather(std::string_view text) {
  if (text.size() > std::numeric_limits<int>::max()) {
    abandon(ErrorKind::input, fmt::format("{} would send {} bytes to rank 0; the limit is 2 GiB",
                                          call_.kind, text.size()));
  }
  lengths_.assign(rank_ == 0 ? size() : 1, text.size());
  texts_.assign(1, std::string(text));
  if (rank_ != 0) {
    send(0, 0, std::as_bytes(std::span(lengths_)));
    send(0, 0, std::as_bytes(std::span(texts_[0])));
    finish_transfers();
    texts_.clear();
    return {};
  }

  texts_.resize(size());
  for (int peer = 1; peer < size(); ++peer)
    receive(peer, 0, std::as_writable_bytes(std::span(&lengths_[peer], 1)));
  finish_transfers();
  for (int peer = 1; peer < size(); ++peer) {
    texts_[peer].resize(lengths_[peer]);
    receive(peer, 0, std::as_writable_bytes(std::span(texts_[peer])));
  }
  finish_transfers();
  return std::exchange(texts_, {});
}

void Channel::wait_until(const std::function<bool()>& done) {
  const std::scoped_lock lock(in_use_);
  const ScopedValue busy(is_busy_, true);
  if (done()) return;
  const Clock::time_point start = Clock::now();
  const Clock::duration yielding_time =
      all_have_entered_ ? yielding_time_for_data : yielding_time_for_ranks;
  for (Clock::duration waited{}; waited < yielding_time; waited = Clock::now() - start) {
    if (done()) return;
    const bool spins = !is_oversubscribed_ && waited < spinning_time;
    // Once all ranks are in the call, polling would slow a sum in shared memory. But between hosts,
    // a send that MPI calls complete may still wait in its queue.
    const bool polls = all_have_entered_ ? !spins && roster_.host_names.size() > 1
                                         : !spins || waited > time_before_polling;
    if (polls && transfers_.empty()) transfers_.poll_mpi();
    if (spins) {
      relax_processor();
    } else {
      sched_yield();
    }
  }
  wait_slowly(done, start);
}

void Channel::wait_slowly(const std::function<bool()>& done, Clock::time_point start) {
  if (fault_) break_with(*fault_);
  RunningClock clock(start);
  watch_.start_waiting(start, limits_);
  while (!done()) {
    const Clock::time_point now = clock.now();
    if (const auto verdict = watch_.poll(now)) break_with(*verdict);
    check_interrupts();
    if (let_mpi_progress()) continue;
    std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 64, longest_nap));
  }
}

void Channel::check_interrupts() {
  try {
    // A copy, since the handler that it runs may end the job.
    if (const auto check = interrupt_check_) check();
  } catch (...) {
    interrupt();
    throw;
  }
  if (fault_) break_with(*fault_);
}

/// MPI does not say whether a poll has moved data, but such a poll takes much longer than an idle
/// one. The first after a nap is always slow, since the caches are cold.
bool Channel::let_mpi_progress() {
  constexpr auto look = 20us;
  constexpr auto look_after_work = 300us;
  transfers_.poll_mpi();
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start, end = start + look; now < end;) {
    if (now - start > longest_nap) return true;
    transfers_.poll_mpi();
    const Clock::duration took = Clock::now() - now;
    quickest_poll_ = std::min(quickest_poll_, took);
    const bool has_worked = took > 4 * quickest_poll_ + 5us;
    if (is_oversubscribed_ && now - start > look) sched_yield();
    now = Clock::now();
    if (has_worked) end = now + look_after_work;
  }
  return false;
}

/// MPI may fail because a peer has died. The roll call names that peer, which MPI's text does not.
void Channel::check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  mpi_error_ = mpi_error_text(status);
  limits_ = {.deadline = 0s};
  wait_slowly([] { return false; }, Clock::now());
}

}  // namespace distinit::detail
