#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/connection.hpp"
#include "transport/control_messages.hpp"

namespace distinit::detail {

/// Brings the ranks' last records to rank 0 after the job has failed, so that the trace has them.
///
/// Collectives no longer work then, and any rank may be dead or stuck. So the text travels in short
/// messages that cannot block, and each side gives up when the other is silent. The senders stay
/// until rank 0 releases them, because the launcher kills every rank once the first one has ended.
class Handover {
 public:
  /// The caller holds the job's lock.
  explicit Handover(const Connection& connection);

  /// For the other ranks. `next_lines` returns whole lines, and nothing when there are no more.
  void send(const std::function<std::string()>& next_lines);

  /// For rank 0. `take_line` gets each rank's lines in order, with their line feeds. Returns the
  /// ranks whose lines did not all come.
  [[nodiscard]] std::vector<int> receive(
      const std::function<void(int rank, std::string_view line)>& take_line);

  /// For rank 0, once it has saved the lines.
  void release();

 private:
  ControlMessages messages_;
  int size_;
};

}  // namespace distinit::detail
