// Computes torchrun's variables over MPI, for `distinit exec --torch`.

#include "cli/exec/rendezvous.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/socket.h>

#include <distinit/collectives.hpp>

#include "cli/exec/exports.hpp"
#include "collective/job.hpp"
#include "facts/launcher.hpp"
#include "runtime/rendezvous.hpp"
#include "support/entropy.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using Texts = std::vector<std::string>;

/// Collective over `comm`: every rank's list.
std::vector<Texts> all_gather_lists(const Texts& own, const detail::Comm& comm) {
  std::vector<Texts> lists;
  for (const auto& text : comm.all_gather(fmt::to_string(fmt::join(own, ",")))) {
    const auto items = detail::split(text, ',');
    lists.push_back(text.empty() ? Texts() : Texts(items.begin(), items.end()));
  }
  return lists;
}

/// The socket is left open, so that the port stays ours until exec() closes it.
int reserve_port() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0 || bind(descriptor, generic, length) != 0 ||
      getsockname(descriptor, generic, &length) != 0) {
    detail::fail(ErrorKind::system, "cannot find a free port ({}); set MASTER_PORT",
                 detail::system_message(errno));
  }
  return ntohs(address.sin_port);
}

/// Collective. Rank 0 chooses MASTER_ADDR and MASTER_PORT, since the user may have set them only
/// there.
detail::Environment meeting_point(const Context& dist, const detail::Environment& inherited) {
  const detail::Rendezvous found = detail::find_rendezvous(dist);
  std::string address = detail::variable(inherited, "MASTER_ADDR").value_or(found.address);
  std::string port = detail::variable(inherited, "MASTER_PORT").value_or("");
  on_rank_zero(dist, [&] {
    if (port.empty()) port = std::to_string(reserve_port());
  });
  broadcast(dist, address);
  broadcast(dist, port);
  detail::Environment variables{
      {"MASTER_ADDR", detail::variable(inherited, "MASTER_ADDR").value_or(address)},
      {"MASTER_PORT", detail::variable(inherited, "MASTER_PORT").value_or(port)}};
  if (found.gloo_interface) variables[detail::gloo_interface_variable] = *found.gloo_interface;
  return variables;
}

/// Collective. These variables tell frameworks that a launcher has already started their processes.
/// Without them, Lightning asks Slurm or starts MPI.
detail::Environment elastic_variables(const Context& dist, const detail::Environment& inherited) {
  std::string run_id = fmt::format("{}{:016x}", detail::own_run_id_prefix, detail::random_bits());
  broadcast(dist, run_id);
  detail::Environment variables{{"TORCHELASTIC_RUN_ID", run_id},
                                {"TORCHELASTIC_RESTART_COUNT", "0"},
                                {"TORCHELASTIC_MAX_RESTARTS", "0"},
                                // No agent runs, so rank 0 hosts the store.
                                {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                                {"ROLE_NAME", "default"}};
  std::erase_if(variables, [&](const auto& entry) {
    return detail::variable(inherited, entry.first).has_value();
  });
  return variables;
}

}  // namespace

detail::Environment torch_exports(const Context& dist, const detail::Environment& inherited) {
  Texts uuids;
  for (const Gpu& gpu : dist.gpus()) uuids.push_back(gpu.uuid);
  detail::Environment variables = torch_device_exports(
      dist.job().facts.gpu, all_gather_lists(uuids, dist.job().connection->local()),
      dist.local_rank());
  variables.merge(meeting_point(dist, inherited));
  variables.merge(elastic_variables(dist, inherited));
  variables.insert({{"RANK", std::to_string(dist.rank())},
                    {"WORLD_SIZE", std::to_string(dist.size())},
                    {"LOCAL_WORLD_SIZE", std::to_string(dist.local_size())},
                    {"ROLE_RANK", std::to_string(dist.rank())},
                    {"ROLE_WORLD_SIZE", std::to_string(dist.size())},
                    {"GROUP_RANK", std::to_string(dist.node_rank())},
                    {"GROUP_WORLD_SIZE", std::to_string(dist.node_count())}});
  return variables;
}

}  // namespace distinit::cli
