#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "bootstrap/pmi_server.hpp"
#include "bootstrap/socket.hpp"
#include "support/clock.hpp"

namespace distinit::detail {

/// Runs a `PmiServer` on a thread of rank 0, until all ranks have disconnected. The object must
/// live as long as the process.
///
/// Ranks on this host connect to a local socket, which admits only processes of the same user. That
/// socket stays open while the job runs, so a second job with the same name cannot start. Ranks on
/// other hosts connect to a TCP port, which is closed before the ranks are welcomed.
class PmiServerThread {
 public:
  /// `on_error` is called on the thread if the server cannot go on.
  PmiServerThread(int size, Socket local_listener, std::function<void(std::string)> on_error);

  /// Admits the clients of this listener if they know `key`.
  void open_to_other_hosts(Socket listener, std::string key);

 private:
  struct Peer {
    Socket socket;
    Clock::time_point connected_at = Clock::now();
  };

  void serve();
  void accept_clients();
  void read_from(PmiServer::Client client);
  void drop_strangers();
  void drop(PmiServer::Client client);
  void send_replies();

  /// Guards all members, and is free only while the thread waits.
  std::mutex mutex_;
  PmiServer server_;
  Socket local_listener_;
  Socket remote_listener_;
  std::string remote_key_;
  std::map<PmiServer::Client, Peer> peers_;
  std::size_t most_peers_;
};

}  // namespace distinit::detail
