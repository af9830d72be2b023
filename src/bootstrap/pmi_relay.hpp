#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "bootstrap/socket.hpp"

namespace distinit::detail {

/// A rank's connection to the `PmiServer`, once it has joined. A thread passes MPICH's requests to
/// the server and its answers back, and takes distinit's own messages out of that stream. It also
/// answers `finalize` itself, which MPICH may send at exit, when rank 0 is gone. The object must
/// live as long as the process.
class PmiRelay {
 public:
  /// These are called on the relay's thread, and must end the process.
  struct Handlers {
    /// Another rank has ended too early. `host` is empty for rank 0, whose end closes the server.
    std::function<void(int rank, const std::string& host)> on_rank_lost;
    /// This rank has called MPI_Abort, or MPICH has after an error.
    std::function<void(int status)> on_abort;
  };

  /// `first_answer` is the server's answer to `join`.
  PmiRelay(Socket server, const std::string& first_answer, Handlers handlers);

  /// The descriptor for `PMI_FD`, which then belongs to MPICH.
  [[nodiscard]] int take_mpi_descriptor() { return mpi_end_.release(); }

  /// Returns whether all ranks have joined.
  [[nodiscard]] bool wait_for_welcome(std::chrono::milliseconds limit);

  /// Whether all ranks share one machine. It is known after the welcome.
  [[nodiscard]] bool is_on_one_machine() const { return is_on_one_machine_; }

  /// The ranks that had not joined at the server's last announcement.
  [[nodiscard]] std::vector<int> missing_ranks();

  /// Tells the server that all ranks may exit, and waits until it has told them.
  void leave();

 private:
  void relay();
  void pass_to_server(const std::string& line);
  void pass_to_mpi(const std::string& line);
  void lose_server();

  Handlers handlers_;
  Socket server_;
  Socket own_end_;
  Socket mpi_end_;
  // Only the thread uses these two.
  bool is_connected_ = true;
  bool awaits_answer_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> missing_;
  bool is_welcomed_ = false;
  bool is_on_one_machine_ = false;
  bool is_ending_ = false;
};

}  // namespace distinit::detail
