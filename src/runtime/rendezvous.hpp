#pragma once

#include <distinit/context.hpp>
#include <optional>
#include <string>

namespace distinit::detail {

inline constexpr const char* gloo_interface_variable = "GLOO_SOCKET_IFNAME";

/// What `torch.distributed` needs to connect a job's hosts.
struct Rendezvous {
  /// Where the others reach rank 0: an address, or its host's name if it has none that fits.
  std::string address;
  /// For GLOO_SOCKET_IFNAME, if that is unset and this host's name would leave Gloo on loopback.
  std::optional<std::string> gloo_interface{};
  /// This host's name resolves to an address that other hosts may reach.
  bool has_usable_name = true;
};

/// Collective. Warns if Gloo needs an interface and none fits.
[[nodiscard]] Rendezvous find_rendezvous(const Context& dist);

}  // namespace distinit::detail
