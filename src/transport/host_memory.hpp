#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace distinit::detail {

/// Tells the other ranks of a host how to open the first rank's memory file through /proc.
struct ShmHandle {
  std::int64_t process = 0;
  /// The file descriptor in `process`. It is negative if the file could not be created.
  std::int64_t file = -1;
  /// A random number in the file's name, by which the other ranks recognise the file.
  std::uint64_t token = 0;
};

/// The memory that a group's ranks on one host share. Each rank has small mailboxes, into which its
/// peers write the messages that open a collective. It also has large outboxes, into which it
/// writes data for its peers to read.
///
/// Mailboxes and outboxes come in pairs, whose two halves are used in turn. No rank can start a
/// third use before all ranks have started the second. So a writer never has to ask whether its
/// readers are done.
///
/// The memory is an anonymous file (memfd), so nothing is left behind after a crash, and the size
/// of /dev/shm does not matter. A page costs nothing until it is used.
class HostMemory {
 public:
  static constexpr std::size_t message_bytes = 16384 + 64;
  static constexpr std::size_t outbox_bytes = std::size_t{4} << 20U;

  /// `members` are the group's ranks on this host, in ascending order. `rounds` is the number of
  /// rounds in the exchange that opens a collective.
  HostMemory(std::vector<int> members, int rank, int rounds);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  /// The first member creates the file, and all members map it. Once all have tried, they close the
  /// file. If any has failed, they destroy this object, and MPI carries all data.
  [[nodiscard]] ShmHandle create();
  [[nodiscard]] bool map(const ShmHandle& handle);
  void close_file();

  /// Whether `rank` shares this memory.
  [[nodiscard]] bool reaches(int rank) const;

  /// Writes a message into the mailbox of rank `to`. A rank gets at most one message in each round
  /// of collective number `sequence`.
  void post(int to, int round, std::uint64_t sequence, std::span<const std::byte> header,
            std::span<const std::byte> body);
  /// The message in this rank's mailbox, or null if it has not arrived.
  [[nodiscard]] const std::byte* message(int round, std::uint64_t sequence) const;

  /// Switches to the other outbox of the pair. Ranks that exchange data must call this equally
  /// often. This rank's outbox then starts `skew` bytes into a cache line, and is that much
  /// shorter. The skew gives it the alignment of the user's buffer.
  void turn_outboxes(std::size_t skew);
  /// The current outbox of `rank`. Another rank's outbox is valid only once that rank has published
  /// it.
  [[nodiscard]] std::byte* outbox(int rank) const;
  /// Tells the other ranks that this rank's current outbox is ready to be read.
  void publish_outbox();
  /// Whether the ranks from `first` up to but not including `last` have published their outboxes.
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
