#pragma once

#include <distinit/context.hpp>
#include <optional>
#include <string>

namespace distinit::detail {

inline constexpr const char* gloo_interface_variable = "GLOO_SOCKET_IFNAME";

/// What `torch.distributed` needs to connect a job's hosts.
struct Rendezvous {
  /// Where the other hosts reach rank 0: an address, or its host's name if no address fits.
  std::string address;
  /// The value for GLOO_SOCKET_IFNAME, if that is unset and Gloo would otherwise listen on
  /// loopback.
  std::optional<std::string> gloo_interface{};
  /// Whether this host's name resolves to an address that other hosts may reach.
  bool has_usable_name = true;
};

/// Collective. Warns if Gloo needs an interface and none fits.
[[nodiscard]] Rendezvous find_rendezvous(const Context& dist);

}  // namespace distinit::detail
