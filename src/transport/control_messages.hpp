#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>

namespace distinit::detail {

/// Short messages that any rank may send at any time, and that nobody waits for.
class ControlMessages {
 public:
  /// Short enough that MPI sends it eagerly, so that receiving cannot block on a dead sender.
  static constexpr std::size_t longest_text = 3490;

  /// The sender gives `kind` and `number` their meaning.
  struct Message {
    int peer;
    char kind;
    std::uint64_t number;
    std::string text;
  };

  ControlMessages(MPI_Comm comm, int tag) : comm_(comm), tag_(tag) {}

  /// Cuts its text to the longest.
  void send(const Message& message);
  [[nodiscard]] std::optional<Message> receive();

  /// Returns whether all that were sent have left.
  bool flush();
  /// Drops those that have come.
  void drain();

 private:
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm comm_;
  int tag_;
  std::list<Outgoing> outgoing_;
};

}  // namespace distinit::detail
