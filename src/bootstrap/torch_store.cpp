#include "bootstrap/torch_store.hpp"

#include <cstdint>
#include <cstring>

#include "bootstrap/pmi_server.hpp"

namespace distinit::detail {
namespace {

/// A request is one of these bytes and its arguments. Numbers are in the host's byte order.
enum class StoreRequest : std::uint8_t { validate = 0, set = 1, get = 3, check = 5, ping = 13 };
constexpr std::uint32_t store_magic_number = 0x3C85F7CE;
constexpr std::uint8_t store_has_keys = 0;
/// The store echoes the four bytes of a ping.
constexpr std::string_view ping_text = "ping";

template <class Number>
std::string wire_bytes(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string with_length(std::string_view text) {
  return wire_bytes<std::uint64_t>(text.size()).append(text);
}

}  // namespace

Service identify_service(const Socket& socket) {
  if (!socket) return Service::nothing;
  if (!socket.send(wire_bytes(StoreRequest::validate) + wire_bytes(store_magic_number) +
                   wire_bytes(StoreRequest::ping).append(ping_text))) {
    return Service::unknown;
  }
  const std::optional<std::string> answer = socket.receive(ping_text.size());
  if (answer == ping_text) return Service::torch_store;
  return answer && pmi_server_greeting.starts_with(*answer) ? Service::pmi_server
                                                            : Service::unknown;
}

std::optional<std::string> store_get(const Socket& store, std::string_view key) {
  // A get of a missing key would be an error in the store.
  if (!store.send(wire_bytes(StoreRequest::check) + wire_bytes<std::uint64_t>(1) +
                  with_length(key)) ||
      store.receive(1) != wire_bytes(store_has_keys) ||
      !store.send(wire_bytes(StoreRequest::get) + with_length(key))) {
    return std::nullopt;
  }
  std::uint64_t length = 0;
  const std::optional<std::string> header = store.receive(sizeof length);
  if (!header) return std::nullopt;
  std::memcpy(&length, header->data(), sizeof length);
  return length <= longest_pmi_line ? store.receive(length) : std::nullopt;
}

bool store_set(const Socket& store, std::string_view key, std::string_view value) {
  // A set has no answer.
  return store.send(wire_bytes(StoreRequest::set) + with_length(key) + with_length(value)) &&
         store_get(store, key) == value;
}

}  // namespace distinit::detail
