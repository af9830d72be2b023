#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <string>

namespace distinit::detail {

/// A pipe that collects the short output of another process, such as Python's stack frames, without
/// a temporary file. Neither end ever blocks, so output beyond the pipe's capacity is lost.
class Pipe {
 public:
  Pipe() {
    if (pipe2(ends_.data(), O_NONBLOCK | O_CLOEXEC) != 0) ends_ = {-1, -1};
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() {
    for (const int end : ends_) close(end);
  }

  /// -1 if the process is out of file descriptors.
  [[nodiscard]] int writing_end() const { return ends_[1]; }

  /// The capacities of all of a user's pipes share one limit, so an idle pipe should be small.
  void set_capacity(int bytes) const { fcntl(ends_[1], F_SETPIPE_SZ, bytes); }

  /// Takes out what has been written so far.
  [[nodiscard]] std::string drain() const {
    std::string text;
    std::array<char, 4096> piece{};
    for (ssize_t bytes = 0; (bytes = read(ends_[0], piece.data(), piece.size())) > 0;)
      text.append(piece.data(), bytes);
    return text;
  }

 private:
  std::array<int, 2> ends_{-1, -1};
};

}  // namespace distinit::detail
