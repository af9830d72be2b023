#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace distinit::detail {

/// Memory that the ranks of one host share. It has no name, so nothing can be left behind, and the
/// size of /dev/shm does not matter.
///
/// Mailboxes and outboxes come in pairs that are used in turn. Nobody can start a third use before
/// all have started the second, so a writer never needs to ask whether its readers are done.
class HostMemory {
 public:
  static constexpr std::size_t letter_bytes = 16384 + 64;
  static constexpr std::size_t outbox_bytes = std::size_t{4} << 20U;

  /// Collective over `local`, whose ranks in the job are `members`. Null on all of them if one
  /// cannot map it; then MPI carries everything.
  [[nodiscard]] static std::unique_ptr<HostMemory> open(MPI_Comm local, std::vector<int> members,
                                                        int rank, int rounds);

  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  [[nodiscard]] bool reaches(int rank) const;

  /// A rank gets at most one letter in each round of collective number `sequence`.
  void post(int to, int round, std::uint64_t sequence, std::span<const std::byte> letter);
  /// Null until it has come.
  [[nodiscard]] const std::byte* letter(int round, std::uint64_t sequence) const;

  /// Starts the next use of the outboxes. Ranks that trade make equally many. This rank's then
  /// starts `skew` bytes into a cache line, and is that much shorter.
  void turn_outboxes(std::size_t skew);
  /// Another rank's is known once that has published.
  [[nodiscard]] std::byte* outbox(int rank) const;
  void publish_outbox();
  [[nodiscard]] bool has_published(int rank) const;

 private:
  HostMemory(std::vector<int> members, int rank, int rounds);

  [[nodiscard]] std::size_t area_bytes() const;
  [[nodiscard]] std::size_t total_bytes() const { return members_.size() * area_bytes(); }
  [[nodiscard]] std::byte* area_of(int rank) const;
  [[nodiscard]] std::uint64_t& skew_of(int rank) const;
  [[nodiscard]] std::byte* mailbox(int rank, int round, std::uint64_t sequence) const;

  std::vector<int> members_;
  int rank_;
  int rounds_;
  std::byte* base_ = nullptr;
  std::uint64_t turn_ = 0;
};

}  // namespace distinit::detail
