#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace distinit::detail {

/// How the other ranks of a host find the first one's file.
struct ShmHandle {
  std::int64_t process = 0;
  /// Negative if it could not be made.
  std::int64_t file = -1;
  std::uint64_t token = 0;
};

/// Memory that a group's ranks on one host share. It has no name, so nothing can be left behind,
/// and the size of /dev/shm does not matter. A page costs nothing until it is used.
///
/// Mailboxes and outboxes come in pairs that are used in turn. Nobody can start a third use before
/// all have started the second, so a writer never needs to ask whether its readers are done.
class HostMemory {
 public:
  static constexpr std::size_t message_bytes = 16384 + 64;
  static constexpr std::size_t outbox_bytes = std::size_t{4} << 20U;

  /// `members` are the group's ranks on this host, and `rounds` those of its opening exchange.
  HostMemory(std::vector<int> members, int rank, int rounds);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  /// The first member creates it, and all map it. Once all have tried, they close the file. If any
  /// has failed, they drop it and MPI carries everything.
  [[nodiscard]] ShmHandle create();
  [[nodiscard]] bool map(const ShmHandle& handle);
  void close_file();

  [[nodiscard]] bool reaches(int rank) const;

  /// A rank gets at most one message in each round of collective number `sequence`.
  void post(int to, int round, std::uint64_t sequence, std::span<const std::byte> header,
            std::span<const std::byte> body);
  /// Null until it has come.
  [[nodiscard]] const std::byte* message(int round, std::uint64_t sequence) const;

  /// Starts the next use of the outboxes. Ranks that exchange data make equally many. This rank's
  /// then starts `skew` bytes into a cache line, and is that much shorter.
  void turn_outboxes(std::size_t skew);
  /// Another rank's is known once that has published.
  [[nodiscard]] std::byte* outbox(int rank) const;
  void publish_outbox();
  /// Whether the ranks from `first` up to but not including `last` have.
  [[nodiscard]] bool have_published(int first, int last) const;

 private:
  [[nodiscard]] std::size_t area_bytes() const;
  [[nodiscard]] std::size_t total_bytes() const { return members_.size() * area_bytes(); }
  [[nodiscard]] std::byte* area_of(int rank) const;
  [[nodiscard]] std::uint64_t& skew_of(int rank) const;
  [[nodiscard]] std::byte* mailbox(int rank, int round, std::uint64_t sequence) const;

  std::vector<int> members_;
  int rank_;
  int rounds_;
  int file_ = -1;
  std::byte* base_ = nullptr;
  std::uint64_t turn_ = 0;
};

}  // namespace distinit::detail
