#include "bootstrap/pmi_server_thread.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "support/entropy.hpp"
#include "support/helper_thread.hpp"

namespace distinit::detail {
namespace {

/// A stranger is a client that has not joined. Each rank is one for a moment.
constexpr std::size_t spare_peers_for_strangers = 64;
constexpr std::chrono::seconds time_to_join{10};
/// Each announcement goes to all ranks, so one for each arrival would take quadratic time.
constexpr std::chrono::milliseconds announcement_period{500};
/// While ranks are missing, the thread looks this often for a new listener.
constexpr int joining_poll_milliseconds = 10;

/// The usual limit of 1,024 open files is too low for a large job. The program keeps its share.
void allow_more_open_files(std::size_t count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur / 8 > count) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur + count, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

PmiServerThread::PmiServerThread(int size, Socket local_listener,
                                 std::function<void(std::string)> on_error)
    : server_(size, fmt::format("distinit_{:016x}", random_bits())),
      local_listener_(std::move(local_listener)),
      most_peers_(static_cast<std::size_t>(size) + spare_peers_for_strangers) {
  allow_more_open_files(most_peers_);
  static_cast<void>(start_detached([this, on_error = std::move(on_error)] {
    try {
      serve();
    } catch (const std::exception& error) {
      on_error(error.what());
    }
  }));
}

void PmiServerThread::open_to_other_hosts(Socket listener, std::string key) {
  const std::scoped_lock lock(mutex_);
  if (!server_.is_waiting_for_ranks()) return;
  remote_listener_ = std::move(listener);
  remote_key_ = std::move(key);
}

void PmiServerThread::serve() {
  std::unique_lock lock(mutex_);
  Clock::time_point next_announcement = Clock::now();
  while (!server_.is_over() || !peers_.empty()) {
    std::vector<pollfd> requests;
    for (const Socket* listener : {&local_listener_, &remote_listener_})
      requests.push_back({listener->descriptor(), POLLIN, 0});
    for (const auto& [client, peer] : peers_) requests.push_back({client, POLLIN, 0});
    const int timeout = server_.is_waiting_for_ranks() ? joining_poll_milliseconds : -1;
    lock.unlock();
    poll(requests.data(), requests.size(), timeout);
    lock.lock();

    for (const pollfd& request : requests) {
      if (request.revents != 0 && peers_.contains(request.fd)) read_from(request.fd);
    }
    drop_strangers();
    accept_clients();
    if (Clock::now() >= next_announcement) {
      server_.announce_missing();
      next_announcement = Clock::now() + announcement_period;
    }
    send_replies();
  }
}

void PmiServerThread::accept_clients() {
  for (const Socket* listener : {&local_listener_, &remote_listener_}) {
    Socket socket = *listener ? listener->accept() : Socket();
    const bool is_local = listener == &local_listener_;
    // A rank that finds no room tries again.
    if (!socket || peers_.size() >= most_peers_ || (is_local && !socket.is_peer_same_user()))
      continue;
    const PmiServer::Client client = socket.descriptor();
    peers_.emplace(client, Peer{std::move(socket)});
    server_.connect(client, is_local ? "" : remote_key_);
  }
}

void PmiServerThread::read_from(PmiServer::Client client) {
  Socket& socket = peers_.at(client).socket;
  bool is_healthy = socket.read_available();
  while (is_healthy) {
    const std::optional<std::string> line = socket.lines().take_line();
    if (!line) return;
    is_healthy = server_.receive(client, *line);
  }
  send_replies();
  drop(client);
}

void PmiServerThread::drop_strangers() {
  std::vector<PmiServer::Client> strangers;
  const Clock::time_point too_old = Clock::now() - time_to_join;
  for (const auto& [client, peer] : peers_) {
    if (peer.connected_at < too_old && !server_.has_joined(client)) strangers.push_back(client);
  }
  for (const PmiServer::Client client : strangers) drop(client);
}

void PmiServerThread::drop(PmiServer::Client client) {
  server_.disconnect(client);
  peers_.erase(client);
}

void PmiServerThread::send_replies() {
  // A rank that is welcomed may start PyTorch's store at once, on the same port.
  if (!server_.is_waiting_for_ranks()) remote_listener_ = {};
  if (server_.is_over()) local_listener_ = {};
  // Dropping a client may cause more replies.
  for (auto replies = server_.take_replies(); !replies.empty(); replies = server_.take_replies()) {
    for (const auto& [client, line] : replies) {
      // A client has one request at a time, so a full buffer means that it does not read.
      if (peers_.contains(client) && !peers_.at(client).socket.send_line(line)) drop(client);
    }
  }
}

}  // namespace distinit::detail
