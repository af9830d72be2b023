// How a collective's data moves, and how a rank waits for it.

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <limits>
#include <thread>

#include "collective/channel.hpp"
#include "support/fail.hpp"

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

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Channel::send(int peer, int lane, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  check_mpi(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer,
                      first_lane_tag + lane, comm_, &transfers_.emplace_back()));
}

void Channel::receive(int peer, int lane, std::span<std::byte> bytes) {
  if (bytes.empty()) return;
  check_mpi(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer,
                      first_lane_tag + lane, comm_, &transfers_.emplace_back()));
}

void Channel::finish_transfers() {
  if (transfers_.empty()) return;
  wait_until([this] {
    int all_done = 0;
    check_mpi(MPI_Testall(static_cast<int>(transfers_.size()), transfers_.data(), &all_done,
                          MPI_STATUSES_IGNORE));
    return all_done != 0;
  });
  transfers_.clear();
}

void Channel::broadcast(std::span<std::byte> bytes, int root) {
  // In pieces, since MPI counts in int and the deadline is for a wait without progress.
  constexpr std::size_t longest = std::size_t{16} << 20U;
  for (std::size_t done = 0; done < bytes.size(); done += longest) {
    const auto count = static_cast<int>(std::min(longest, bytes.size() - done));
    check_mpi(MPI_Ibcast(&bytes[done], count, MPI_BYTE, root, comm_, &transfers_.emplace_back()));
    finish_transfers();
  }
}

void Channel::broadcast(std::string& text, int root) {
  std::uint64_t length = text.size();
  broadcast(std::as_writable_bytes(std::span(&length, 1)), root);
  text.resize(length);
  broadcast(std::as_writable_bytes(std::span(text)), root);
}

std::vector<std::string> Channel::gather(std::string_view text) {
  const std::uint64_t length = text.size();
  std::vector<std::uint64_t> lengths(rank_ == 0 ? size() : 0);
  check_mpi(MPI_Igather(&length, 1, MPI_UINT64_T, lengths.data(), 1, MPI_UINT64_T, 0, comm_,
                        &transfers_.emplace_back()));
  finish_transfers();
  if (length > std::numeric_limits<int>::max()) {
    abandon(ErrorKind::input, fmt::format("{} would send {} bytes to rank 0; the limit is 2 GiB",
                                          call_.kind, length));
  }

  std::vector<std::string> texts(lengths.size());
  for (int peer = 1; peer < std::ssize(texts); ++peer) {
    texts[peer].resize(std::min<std::size_t>(lengths[peer], std::numeric_limits<int>::max()));
    receive(peer, 0, std::as_writable_bytes(std::span(texts[peer])));
  }
  if (rank_ == 0) {
    texts[0] = text;
  } else {
    send(0, 0, std::as_bytes(std::span(text)));
  }
  finish_transfers();
  return texts;
}

void Channel::wait_until(const std::function<bool()>& done) {
  const std::scoped_lock lock(in_use_);
  if (done()) return;
  const Clock::time_point start = Clock::now();
  while (!is_oversubscribed_ && Clock::now() - start < spinning_time) {
    if (done()) return;
    relax_processor();
  }
  while (Clock::now() - start <
         (all_have_entered_ ? yielding_time_for_data : yielding_time_for_ranks)) {
    if (done()) return;
    // A send that MPI calls complete may still wait in its queue.
    if (int has_come = 0; transfers_.empty() && roster_.host_names.size() > 1) {
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &has_come, MPI_STATUS_IGNORE);
    }
    sched_yield();
  }
  wait_slowly(done, start);
}

void Channel::wait_slowly(const std::function<bool()>& done, Clock::time_point start) {
  if (fault_) break_with(*fault_);
  watch_.start_waiting(start, limits_);
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (const auto verdict = watch_.poll(now)) break_with(*verdict);
    try {
      if (interrupt_check_) interrupt_check_();
    } catch (...) {
      fault_ = {ErrorKind::rank_left, with_own_name("was interrupted in " + call_.describe())};
      throw;
    }
    std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 64, longest_nap));
  }
}

/// MPI fails when a peer has died. The roll call names that peer, which MPI's message does not.
void Channel::check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  limits_ = {.deadline = 0s};
  wait_slowly([] { return false; }, Clock::now());
}

}  // namespace distinit::detail
