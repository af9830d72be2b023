#pragma once

#include <optional>
#include <string>

#include "bootstrap/socket.hpp"
#include "bootstrap/torch_job.hpp"

// How the ranks find rank 0's `PmiServer`. Ranks on its host use a local socket. For the others, it
// depends on what MASTER_PORT holds:
//
// - If PyTorch's store is there, rank 0 listens on a free port, and puts that and a random key into
//   the store. It does so only when a rank on another host has asked through the store. A restart
//   leaves an old entry there, which leads nowhere until the new rank 0 replaces it.
// - If nothing is there, rank 0 listens on MASTER_PORT itself until all ranks have joined.
//
// Both functions make one attempt, and the caller repeats them.

namespace distinit::detail {

/// A socket, and the key that the server requires on it.
struct KeyedSocket {
  Socket socket{};
  std::string key{};
};

/// For rank 0. Gives no socket if no other host needs one yet.
[[nodiscard]] KeyedSocket listen_for_other_hosts(const TorchJob& job);

/// Gives a connection that may lead to the server, or no socket.
[[nodiscard]] KeyedSocket connect_to_rank_zero(const TorchJob& job);

}  // namespace distinit::detail
