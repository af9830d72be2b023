#pragma once

#include <string>

#include "support/environment.hpp"

namespace distinit::detail {

/// The job as torchrun's variables describe it.
struct TorchJob {
  int rank = 0;
  int size = 1;
  /// MASTER_ADDR and MASTER_PORT, or empty and 0.
  std::string address{};
  int port = 0;
  /// If true, no TCP port is opened or contacted.
  bool is_on_one_host = true;
  /// Whether torchrun's agent says that its store serves the port.
  bool expects_store = false;
  /// The name of rank 0's local socket.
  std::string local_name{};
  /// What a rank on another host must know to join.
  std::string key{};
};

/// Throws for a variable that is missing or invalid.
[[nodiscard]] TorchJob read_torch_job(const Environment& environment);

}  // namespace distinit::detail
