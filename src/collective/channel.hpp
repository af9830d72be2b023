#pragma once

#include <mpi.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "collective/butterfly.hpp"
#include "collective/call.hpp"
#include "collective/stall_watch.hpp"
#include "transport/host_memory.hpp"
#include "transport/roster.hpp"
#include "transport/transfers.hpp"

namespace distinit::detail {

/// The one way for distinit's ranks to talk. A collective starts with `enter`, which numbers it
/// and checks that all ranks make the same call. The other calls carry its data. Every wait is
/// under the deadline.
class Channel {
 public:
  /// The most bytes that can ride along with `enter`.
  static constexpr std::size_t max_payload = 16384;

  /// Merges the payloads of two neighbouring groups of ranks. `result` may be one of the two.
  using Combine = void (*)(const std::byte* lower, const std::byte* upper, std::byte* result,
                           std::size_t bytes);

  /// A collective that is under way on this rank. While it lives, any other call is refused. If an
  /// exception leaves it on this rank alone, the job cannot go on.
  class [[nodiscard]] Collective {
   public:
    Collective(Collective&&) noexcept = default;
    ~Collective();

   private:
    friend Channel;
    Collective(Channel& channel, std::string_view kind);

    Channel* channel_;
    std::unique_lock<std::recursive_mutex> lock_;
    int exceptions_ = std::uncaught_exceptions();
  };

  /// Collective. `comm` is for the channel alone; `local` joins the ranks of this host, and
  /// `is_oversubscribed` says that they outnumber their CPUs. The first call throws if the ranks
  /// differ in `version`, which is such as 10203 for 1.2.3.
  Channel(MPI_Comm comm, MPI_Comm local, Roster roster, bool is_oversubscribed,
          std::uint32_t version);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(roster_.host_of.size()); }
  [[nodiscard]] const Roster& roster() const { return roster_; }
  /// Null if this host's ranks talk through MPI.
  [[nodiscard]] HostMemory* host_memory() const { return host_memory_.get(); }

  /// Zero is no deadline. Until this is called, waits neither warn nor end.
  void set_timeout(Seconds timeout);

  /// `check` is called now and then during a long wait. If it throws, the job cannot go on.
  void set_interrupt_check(std::function<void()> check) { interrupt_check_ = std::move(check); }

  /// Returns once all ranks have made the same call. Else all throw the same error. Keep the result
  /// until the call's data has moved.
  Collective enter(const Call& call) { return enter(call, {}, nullptr); }

  /// The same, and in the same messages replaces `payload` by that of all ranks, combined in the
  /// sum tree's order. Matching calls must have payloads of one size.
  Collective enter(const Call& call, std::span<std::byte> payload, Combine combine);

  /// A whole collective that has no further data.
  void agree(const Call& call, std::span<std::byte> payload = {}, Combine combine = nullptr) {
    static_cast<void>(enter(call, payload, combine));
  }

  /// Keeps other threads out of a call that is made of several collectives. Throws as `enter` does
  /// if the call, which `kind` names, comes at the wrong time or place.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> claim(std::string_view kind);

  void broadcast(std::span<std::byte> bytes, int root);
  void broadcast(std::string& text, int root);

  /// Every rank's text, by rank, on rank 0; nothing on the others.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text);

  /// Start transfers of less than 2 GiB; empty ones are left out. Within a `lane`, those between
  /// two ranks pair up in order.
  void send(int peer, int lane, std::span<const std::byte> bytes);
  void receive(int peer, int lane, std::span<std::byte> bytes);
  void finish_transfers();

  /// Throws rank 0's `message` on every rank.
  [[noreturn]] void fail_together(ErrorKind kind, std::string message);

  /// Throws `problem` on every rank, followed by what each gives as its `own` side of it.
  [[noreturn]] void fail_with_sides(ErrorKind kind, std::string_view problem, std::string_view own);

  /// Polls `done` without spinning for long. Warns, and at the deadline throws, naming the ranks
  /// that it waits for.
  void wait_until(const std::function<bool()>& done);

  /// Throws `message` here, and on the other ranks as soon as they wait. The job cannot go on.
  [[noreturn]] void abandon(ErrorKind kind, const std::string& message);

  /// How a rank ends.
  struct ExitInfo {
    /// Such as "exited with status 1".
    std::string reason;
    /// What it caught, if anything. It is logged once for all ranks that say the same.
    std::string error{};
    /// It waits for the others without a deadline, rather than for a moment.
    bool is_clean = true;
  };

  /// The last collective. Returns whether all ranks are ending, so that MPI can be finalized; if
  /// not, the reason is logged. `last_steps` is told whether the job is sound, and if so may still
  /// make collective calls.
  bool leave(const ExitInfo& exit, void (*last_steps)(bool together)) noexcept;

  /// For `last_steps`: the ranks end together, but not all of them cleanly.
  [[nodiscard]] bool has_ended_in_failure() const { return has_ended_in_failure_; }

  /// Safe from any thread.
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  /// Why the job cannot go on, if it cannot.
  [[nodiscard]] const std::optional<Verdict>& fault() const { return fault_; }

 private:
  /// What travels in the opening exchange.
  struct alignas(64) Envelope {
    std::uint64_t signature;
    std::uint32_t has_trouble;
    /// Every release has it here. It is 0 in 0.1.0.
    std::uint32_t version;
    std::array<std::byte, max_payload> payload;
  };
  static_assert(sizeof(Envelope) <= HostMemory::letter_bytes);

  /// Nothing if all ranks make this call without a failure. Throws if one has left instead.
  [[nodiscard]] std::optional<Verdict> meet(const Call& call, std::span<std::byte> payload,
                                            Combine combine);
  [[nodiscard]] bool meet_to_leave(const ExitInfo& exit) noexcept;
  [[nodiscard]] bool leave_after_interruption(const ExitInfo& exit) noexcept;
  void interrupt();
  void check_version(int peer, const std::byte* letter);
  [[nodiscard]] bool all_agree(std::span<std::byte> payload, Combine combine);
  void post(int peer, int round, std::size_t payload_bytes);
  [[nodiscard]] const std::byte* await_letter(int peer, int round);
  [[nodiscard]] Verdict diagnose();
  [[nodiscard]] RankState own_state() const;
  void wait_slowly(const std::function<bool()>& done, Clock::time_point start);
  void check_interrupts();
  /// Returns whether MPI still has work.
  bool let_mpi_progress();
  void check_mpi(int status);
  void set_fault(const Verdict& verdict);
  [[noreturn]] void break_with(const Verdict& verdict);

  Envelope own_{};
  Envelope incoming_{};
  MPI_Comm comm_;
  int rank_;
  bool is_oversubscribed_;
  /// MPI was started for one thread only.
  bool needs_main_thread_;
  Roster roster_;
  std::vector<ButterflyRound> rounds_;
  std::unique_ptr<HostMemory> host_memory_;
  StallWatch watch_;
  StallWatch::Limits limits_;
  std::function<void()> interrupt_check_;

  /// Held while a thread is inside, since a rank may exit from another thread.
  std::recursive_mutex in_use_;
  /// That thread is in a collective or a wait, from where a handler may call back.
  bool is_busy_ = false;
  /// The exception in flight is thrown on every rank.
  bool fails_together_ = false;
  std::uint64_t sequence_ = 0;
  /// The current call. Its texts are copies, since its data may outlast the caller's.
  Call call_;
  struct {
    std::string kind, name, arguments, failure;
  } call_texts_;
  bool all_have_entered_ = false;
  bool is_leaving_ = false;
  bool has_ended_in_failure_ = false;
  bool is_closed_ = false;
  std::optional<Verdict> fault_;
  std::atomic<bool> has_failed_ = false;

  /// This rank was interrupted, and the others have yet to hear of it.
  bool must_announce_ = false;
  std::string mpi_error_;

  Transfers transfers_;
  /// What `gather` and the broadcast of a text move. They outlive a call that fails.
  std::vector<std::uint64_t> lengths_;
  std::vector<std::string> texts_;
  Clock::duration quickest_poll_ = Clock::duration::max();
};

}  // namespace distinit::detail
