#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bootstrap/socket.hpp"

// A small client of PyTorch's `TCPStore`, since a C++ program need not link LibTorch. The store's
// protocol is private. So a caller first checks what it talks to, and every answer is validated.

namespace distinit::detail {

enum class Service { nothing, torch_store, pmi_server, unknown };

/// Greets the peer as a store's client does. The other calls may follow if it is a `torch_store`,
/// which takes PyTorch 2.5 or newer.
[[nodiscard]] Service identify_service(const Socket& socket);

/// Returns nothing if the key is not set, or the store does not answer.
[[nodiscard]] std::optional<std::string> store_get(const Socket& store, std::string_view key);

/// Returns whether the store now holds the value.
[[nodiscard]] bool store_set(const Socket& store, std::string_view key, std::string_view value);

}  // namespace distinit::detail
