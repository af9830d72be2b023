#include "transport/connection.hpp"

#include <array>
#include <bitset>
#include <utility>

#include "facts/processor.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

template <class Make>
Comm made_by(Make make) {
  MPI_Comm handle = MPI_COMM_NULL;
  if (make(&handle) != MPI_SUCCESS)
    fail(ErrorKind::system,
         "MPI cannot make a communicator; run distinit doctor with the same launcher");
  // Start-up cannot go on without its own exchange, whatever the caller chose for the parent.
  MPI_Comm_set_errhandler(handle, MPI_ERRORS_ARE_FATAL);
  return Comm::of(handle);
}

std::string version_text(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

/// The versions are compared in the first exchange, since all later ones may differ between them.
Comm duplicate_world(MPI_Comm parent) {
  Comm world = made_by([&](MPI_Comm* comm) { return MPI_Comm_dup(parent, comm); });
  require_same_version(world, DISTINIT_VERSION_NUMBER);
  return world;
}

HostMap exchange_host_map(const Comm& world, const Comm& local, const Comm& cross) {
  if (local.size == world.size) return {std::vector<int>(world.size), {host_name()}};

  // The first ranks of the hosts make up one cross communicator, in the order of their ranks.
  std::string names;
  if (local.rank == 0) {
    for (const std::string& name : cross.all_gather(host_name())) names += name + '\0';
  }
  int node = cross.rank;
  MPI_Bcast(&node, 1, MPI_INT, /*root=*/0, local.handle);
  local.broadcast(names);

  HostMap host_map{.host_of = std::vector<int>(world.size), .host_names = {}};
  MPI_Allgather(&node, 1, MPI_INT, host_map.host_of.data(), 1, MPI_INT, world.handle);
  names.pop_back();
  for (const std::string_view name : split(names, '\0')) host_map.host_names.emplace_back(name);
  return host_map;
}

bool outnumber_cpus(const Comm& local) {
  std::bitset<1024> cpus;  // Higher numbers wrap around, which keeps the message short.
  for (const int cpu : allowed_cpus()) cpus.set(cpu % cpus.size());
  MPI_Allreduce(MPI_IN_PLACE, &cpus, sizeof cpus, MPI_BYTE, MPI_BOR, local.handle);
  return std::cmp_greater(local.size, cpus.count());
}

}  // namespace

void require_same_version(const Comm& comm, int version) {
  // The maxima are the newest version and the negated oldest, each with a rank that has it.
  std::array<std::array<int, 2>, 2> extremes{{{version, comm.rank}, {-version, comm.rank}}};
  MPI_Allreduce(MPI_IN_PLACE, extremes.data(), 2, MPI_2INT, MPI_MAXLOC, comm.handle);
  const auto [newest, newest_rank] = extremes[0];
  const auto [negated_oldest, oldest_rank] = extremes[1];
  if (newest == -negated_oldest) return;
  fail_input("rank {} has distinit {}, but rank {} has {}; install one version on every host",
             newest_rank, version_text(newest), oldest_rank, version_text(-negated_oldest));
}

Connection::Connection(MPI_Comm parent)
    : parent_(parent),
      world_(duplicate_world(parent)),
      local_(made_by([&](MPI_Comm* comm) {
        return MPI_Comm_split_type(world_.handle, MPI_COMM_TYPE_SHARED, world_.rank, MPI_INFO_NULL,
                                   comm);
      })),
      cross_(made_by([&](MPI_Comm* comm) {
        if (local_.size == world_.size) return MPI_Comm_dup(MPI_COMM_SELF, comm);
        return MPI_Comm_split(world_.handle, local_.rank, world_.rank, comm);
      })),
      traffic_(made_by([&](MPI_Comm* comm) { return MPI_Comm_dup(world_.handle, comm); })),
      is_oversubscribed_(outnumber_cpus(local_)),
      host_map_(exchange_host_map(world_, local_, cross_)) {
  MPI_Comm_set_errhandler(traffic_.handle, MPI_ERRORS_RETURN);
}

void Connection::inherit_error_handler() const {
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(parent_, &handler);
  set_error_handler(handler);
  MPI_Errhandler_free(&handler);
}

void Connection::return_errors() const { set_error_handler(MPI_ERRORS_RETURN); }

void Connection::set_error_handler(MPI_Errhandler handler) const {
  for (const Comm* comm : {&world_, &local_, &cross_})
    MPI_Comm_set_errhandler(comm->handle, handler);
}

void Connection::close() {
  for (Comm* comm : {&traffic_, &cross_, &local_, &world_}) comm->free();
}

}  // namespace distinit::detail
