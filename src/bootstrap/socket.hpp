#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "bootstrap/pmi_message.hpp"

namespace distinit::detail {

/// How long a peer may take to accept a connection or to answer, before the caller tries again.
inline constexpr std::chrono::milliseconds socket_patience{3000};
inline constexpr std::chrono::milliseconds endless_patience{-1};

/// A stream socket, or none. A child process never keeps it open, not even after a plain fork, so
/// the peer learns at once when this process ends. Each function that opens a socket throws if the
/// process has no file descriptor left.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  /// These give no socket if the name or port is in use. A local socket lies in Linux's abstract
  /// namespace, which no other host can reach. Port 0 is any free port.
  [[nodiscard]] static Socket listen_locally(std::string_view name);
  [[nodiscard]] static Socket listen_on_port(int port);

  /// These give no socket if nobody listens.
  [[nodiscard]] static Socket connect_locally(std::string_view name);
  [[nodiscard]] static Socket connect_to(const std::string& host, int port);

  /// Two connected sockets, which both block, since one is for MPICH.
  [[nodiscard]] static std::pair<Socket, Socket> make_pair();

  /// Gives no socket if no connection is waiting.
  [[nodiscard]] Socket accept() const;

  /// Returns false unless the system has taken all bytes at once.
  [[nodiscard]] bool send(std::string_view bytes) const;
  [[nodiscard]] bool send_line(const std::string& line) const { return send(line + '\n'); }

  /// Waits for exactly `count` bytes.
  [[nodiscard]] std::optional<std::string> receive(std::size_t count) const;

  /// Moves what has arrived into `lines()`. Returns false at the stream's end, or at a line that is
  /// too long.
  [[nodiscard]] bool read_available();
  [[nodiscard]] LineBuffer& lines() { return lines_; }
  /// Waits for the next line, with `patience` for each of its parts.
  [[nodiscard]] std::optional<std::string> receive_line(
      std::chrono::milliseconds patience = socket_patience);

  /// For a local socket.
  [[nodiscard]] bool is_peer_same_user() const;
  /// For TCP.
  [[nodiscard]] bool is_peer_on_this_host() const;
  [[nodiscard]] std::string own_address() const;
  [[nodiscard]] int own_port() const;

  [[nodiscard]] int descriptor() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  /// Hands the descriptor to code that closes it itself.
  [[nodiscard]] int release();

 private:
  explicit Socket(int descriptor);
  [[nodiscard]] bool wait_for(short event,
                              std::chrono::milliseconds patience = socket_patience) const;

  int descriptor_ = -1;
  LineBuffer lines_;
};

/// Whether `host` is "localhost" or a loopback address. It does not ask the resolver, by which a
/// host's own name often means loopback on that host only.
[[nodiscard]] bool is_loopback(std::string_view host);

}  // namespace distinit::detail
