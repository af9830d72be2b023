#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>

namespace distinit::detail {

/// Short messages that any rank may send to any other at any time, outside the order of the
/// collectives. Nothing here blocks: the sender does not wait, and the receiver polls. Each user,
/// such as the stall detector, has its own MPI tag.
class ControlMessages {
 public:
  /// In bytes. It is short enough that MPI sends it eagerly, so that receiving cannot block on a
  /// dead sender.
  static constexpr std::size_t longest_text = 3490;

  /// The sender gives `kind` and `number` their meaning.
  struct Message {
    int peer;
    char kind;
    std::uint64_t number;
    std::string text;
  };

  ControlMessages(MPI_Comm comm, int tag) : comm_(comm), tag_(tag) {}

  /// Truncates the text to `longest_text` bytes.
  void send(const Message& message);
  [[nodiscard]] std::optional<Message> receive();

  /// Advances the sends. Returns whether all of them have completed.
  bool flush();
  /// Discards the messages that have arrived.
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
