#include "bootstrap/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <mutex>
#include <set>

#include "support/fail.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The descriptors that a forked child closes.
struct OpenSockets {
  OpenSockets() {
    pthread_atfork([] { immortal<OpenSockets>().mutex.lock(); },
                   [] { immortal<OpenSockets>().mutex.unlock(); },
                   [] {
                     for (const int descriptor : immortal<OpenSockets>().descriptors)
                       close(descriptor);
                     immortal<OpenSockets>().descriptors.clear();
                     immortal<OpenSockets>().mutex.unlock();
                   });
  }

  std::mutex mutex;
  std::set<int> descriptors;
};

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

SocketAddress abstract_address(std::string_view name) {
  SocketAddress address;
  auto* const local = reinterpret_cast<sockaddr_un*>(address.get());
  local->sun_family = AF_UNIX;
  // A path that starts with a null byte is abstract.
  const std::size_t length = name.copy(&local->sun_path[1], sizeof local->sun_path - 1);
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

[[noreturn]] void fail_for_errno(std::string_view action) {
  fail(ErrorKind::system, "cannot {} for the job's start-up: {}{}", action, system_message(errno),
       errno == EMFILE ? "; raise ulimit -n, since rank 0 needs a socket for each rank" : "");
}

/// After a failed call, throws if it lacked a file descriptor. A caller would otherwise take the
/// failure for a peer that is not there yet, and wait.
void fail_if_out_of_descriptors(std::string_view action) {
  if (errno == EMFILE || errno == ENFILE) fail_for_errno(action);
}

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// A null `host` gives the address that listens on all interfaces.
AddressList resolve(const char* host, int port, int family = AF_UNSPEC) {
  addrinfo hints{};
  hints.ai_flags = AI_PASSIVE;
  hints.ai_family = family;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  errno = 0;
  if (getaddrinfo(host, std::to_string(port).c_str(), &hints, &found) != 0) {
    fail_if_out_of_descriptors("look up a host");
    found = nullptr;
  }
  return {found, freeaddrinfo};
}

struct Endpoint {
  std::string address;
  int port;
};

Endpoint endpoint_of(int descriptor, decltype(getsockname) ask) {
  SocketAddress address;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (ask(descriptor, address.get(), &address.size) == 0) {
    getnameinfo(address.get(), address.size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  }
  return {host.data(), parse_number<int>(port.data()).value_or(0)};
}

void set_option(const Socket& socket, int level, int option, int value) {
  setsockopt(socket.descriptor(), level, option, &value, sizeof value);
}

/// The connection is silent during training, and a firewall forgets such a one. Keep-alive probes
/// prevent that. They give up only after two hours, since `collective_timeout` judges an outage.
void tune_connection(const Socket& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 60);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 120);
}

/// Returns a descriptor, or -1 if the system does not offer this address family.
int open_socket(int family) {
  const int descriptor = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0) fail_if_out_of_descriptors("make a socket");
  return descriptor;
}

/// Returns false if the address is in use.
bool start_listening(const Socket& socket, const sockaddr* address, socklen_t size) {
  if (socket && bind(socket.descriptor(), address, size) == 0 &&
      listen(socket.descriptor(), SOMAXCONN) == 0) {
    return true;
  }
  if (errno != EADDRINUSE) fail_for_errno("listen");
  return false;
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  const std::scoped_lock lock(immortal<OpenSockets>().mutex);
  immortal<OpenSockets>().descriptors.insert(descriptor);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(lines_, other.lines_);
  return *this;
}

Socket::~Socket() {
  if (const int descriptor = release(); descriptor >= 0) close(descriptor);
}

int Socket::release() {
  if (descriptor_ < 0) return -1;
  const std::scoped_lock lock(immortal<OpenSockets>().mutex);
  const bool is_open = immortal<OpenSockets>().descriptors.erase(descriptor_) > 0;
  const int descriptor = std::exchange(descriptor_, -1);
  return is_open ? descriptor : -1;
}

Socket Socket::listen_locally(std::string_view name) {
  Socket listener(open_socket(AF_UNIX));
  SocketAddress address = abstract_address(name);
  return start_listening(listener, address.get(), address.size) ? std::move(listener) : Socket();
}

Socket Socket::listen_on_port(int port) {
  // An IPv6 socket accepts IPv4 too, but a kernel may lack IPv6.
  int family = AF_INET6;
  Socket listener(open_socket(family));
  if (!listener) {
    family = AF_INET;
    listener = Socket(open_socket(family));
  }
  if (!listener) fail_for_errno("make a socket");
  set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // This lets PyTorch listen on the port later, while our connections to it are still open.
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  const AddressList any = resolve(nullptr, port, family);
  if (!any) fail_for_errno("listen");
  return start_listening(listener, any->ai_addr, any->ai_addrlen) ? std::move(listener) : Socket();
}

Socket Socket::connect_locally(std::string_view name) {
  Socket client(open_socket(AF_UNIX));
  if (!client) fail_for_errno("make a socket");
  SocketAddress address = abstract_address(name);
  const bool is_connected = connect(client.descriptor_, address.get(), address.size) == 0;
  return is_connected ? std::move(client) : Socket();
}

Socket Socket::connect_to(const std::string& host, int port) {
  const AddressList addresses = resolve(host.c_str(), port);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Socket client(open_socket(address->ai_family));
    // Linux may connect a socket to itself if nobody listens. That must not block the port.
    set_option(client, SOL_SOCKET, SO_REUSEADDR, 1);
    if (connect(client.descriptor_, address->ai_addr, address->ai_addrlen) != 0 &&
        (errno != EINPROGRESS || !client.wait_for(POLLOUT))) {
      continue;
    }
    const bool has_peer = endpoint_of(client.descriptor_, getpeername).port != 0;
    if (!has_peer || (client.own_port() == port && client.is_peer_on_this_host())) continue;
    tune_connection(client);
    return client;
  }
  return {};
}

std::pair<Socket, Socket> Socket::make_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_for_errno("make a socket");
  return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::accept() const {
  Socket client(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client) fail_if_out_of_descriptors("accept a rank");
  if (client) tune_connection(client);
  return client;
}

bool Socket::send(std::string_view bytes) const {
  return ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT) ==
         std::ssize(bytes);
}

std::optional<std::string> Socket::receive(std::size_t count) const {
  std::string bytes(count, '\0');
  for (std::size_t done = 0; done < count;) {
    if (!wait_for(POLLIN)) return std::nullopt;
    const ssize_t got = recv(descriptor_, &bytes[done], count - done, MSG_DONTWAIT);
    if (got <= 0) return std::nullopt;
    done += static_cast<std::size_t>(got);
  }
  return bytes;
}

bool Socket::read_available() {
  std::array<char, longest_pmi_line> bytes{};
  const ssize_t got = recv(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (got <= 0) return got < 0 && errno == EAGAIN;
  lines_.append({bytes.data(), static_cast<std::size_t>(got)});
  return !lines_.has_overflowed();
}

std::optional<std::string> Socket::receive_line(std::chrono::milliseconds patience) {
  for (;;) {
    if (auto line = lines_.take_line()) return line;
    if (!wait_for(POLLIN, patience) || !read_available()) return std::nullopt;
  }
}

bool Socket::is_peer_same_user() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(descriptor_, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool Socket::is_peer_on_this_host() const {
  const std::string peer = endpoint_of(descriptor_, getpeername).address;
  return is_loopback(peer) || peer == own_address();
}

std::string Socket::own_address() const { return endpoint_of(descriptor_, getsockname).address; }

int Socket::own_port() const { return endpoint_of(descriptor_, getsockname).port; }

bool Socket::wait_for(short event, std::chrono::milliseconds patience) const {
  pollfd request{.fd = descriptor_, .events = event, .revents = 0};
  int ready = 0;
  while ((ready = poll(&request, 1, static_cast<int>(patience.count()))) < 0 && errno == EINTR) {
  }
  return ready > 0;
}

bool is_loopback(std::string_view host) {
  return lower_case(host) == "localhost" || host.starts_with("127.") || host == "::1";
}

}  // namespace distinit::detail
