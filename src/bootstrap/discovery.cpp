#include "bootstrap/discovery.hpp"

#include <fmt/format.h>

#include "bootstrap/torch_store.hpp"
#include "support/entropy.hpp"
#include "support/fail.hpp"

namespace distinit::detail {
namespace {

/// The keys in PyTorch's store.
constexpr std::string_view request_key = "distinit/wanted";
constexpr std::string_view announcement_key = "distinit/server";

KeyedSocket listen_and_announce(const TorchJob& job, const Socket& store) {
  const bool is_store_here = store.is_peer_on_this_host();
  if (is_store_here && !store_get(store, request_key)) return {};
  Socket listener = Socket::listen_on_port(0);
  const std::string token = fmt::format("{:016x}{:016x}", random_bits(), random_bits());
  // Without an address, each rank uses the one by which it has reached the store.
  const std::string announcement =
      fmt::format("cmd=server address={} port={} token={}",
                  is_store_here ? "" : store.own_address(), listener.own_port(), token);
  if (!listener || !store_set(store, announcement_key, announcement)) return {};
  return {std::move(listener), job.key + token};
}

KeyedSocket connect_as_announced(const TorchJob& job, const Socket& store) {
  if (!store.is_peer_on_this_host() && !store_set(store, request_key, "yes")) return {};
  const auto announcement = PmiMessage::parse(store_get(store, announcement_key).value_or(""));
  if (!announcement) return {};
  const std::string address(announcement->text("address"));
  return {Socket::connect_to(address.empty() ? job.address : address,
                             announcement->number("port").value_or(0)),
          job.key + std::string(announcement->text("token"))};
}

}  // namespace

KeyedSocket listen_for_other_hosts(const TorchJob& job) {
  const Socket master = Socket::connect_to(job.address, job.port);
  if (identify_service(master) == Service::torch_store) return listen_and_announce(job, master);
  Socket listener = Socket::listen_on_port(job.port);
  // The agent's store may only have been slow to answer.
  if (!listener && !job.expects_store) {
    fail_input(
        "rank 0 cannot listen on MASTER_PORT {}, which is held by something other than a store of "
        "PyTorch 2.5 or newer; choose another port",
        job.port);
  }
  return {std::move(listener), job.key};
}

KeyedSocket connect_to_rank_zero(const TorchJob& job) {
  Socket local = Socket::connect_locally(job.local_name);
  if (local && local.is_peer_same_user()) return {std::move(local)};
  if (job.is_on_one_host) return {};

  const Socket master = Socket::connect_to(job.address, job.port);
  const Service service = identify_service(master);
  if (service == Service::torch_store) return connect_as_announced(job, master);
  // The greeting for a store has spoilt this connection.
  if (service == Service::pmi_server) return {Socket::connect_to(job.address, job.port), job.key};
  return {};
}

}  // namespace distinit::detail
