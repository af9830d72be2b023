#include "transport/connection.hpp"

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
  if (make(&handle) != MPI_SUCCESS) fail(ErrorKind::system, "MPI cannot make a communicator");
  // Start-up cannot go on without its own exchange, whatever the caller chose for the parent.
  MPI_Comm_set_errhandler(handle, MPI_ERRORS_ARE_FATAL);
  return Comm::of(handle);
}

Roster exchange_roster(const Comm& world, const Comm& local, const Comm& cross) {
  if (local.size == world.size) return {std::vector<int>(world.size), {host_name()}};

  // The first ranks of the hosts make up one cross communicator, in the order of their ranks.
  std::string names;
  if (local.rank == 0) {
    for (const std::string& name : cross.all_gather(host_name())) names += name + '\0';
  }
  int node = cross.rank;
  MPI_Bcast(&node, 1, MPI_INT, 0, local.handle);
  local.broadcast(names);

  Roster roster{.host_of = std::vector<int>(world.size), .host_names = {}};
  MPI_Allgather(&node, 1, MPI_INT, roster.host_of.data(), 1, MPI_INT, world.handle);
  names.pop_back();
  for (const std::string_view name : split(names, '\0')) roster.host_names.emplace_back(name);
  return roster;
}

bool outnumber_cpus(const Comm& local) {
  std::bitset<1024> cpus;  // Higher numbers wrap around, which keeps the message short.
  for (const int cpu : allowed_cpus()) cpus.set(cpu % cpus.size());
  MPI_Allreduce(MPI_IN_PLACE, &cpus, sizeof cpus, MPI_BYTE, MPI_BOR, local.handle);
  return std::cmp_greater(local.size, cpus.count());
}

}  // namespace

Connection::Connection(MPI_Comm parent)
    : parent_(parent),
      world_(made_by([&](MPI_Comm* comm) { return MPI_Comm_dup(parent, comm); })),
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
      roster_(exchange_roster(world_, local_, cross_)) {
  MPI_Comm_set_errhandler(traffic_.handle, MPI_ERRORS_RETURN);
}

std::unique_ptr<HostMemory> Connection::share_host_memory(int rounds) const {
  if (local_.size < 2) return nullptr;
  auto memory = std::make_unique<HostMemory>(roster_.on_host_of(world_.rank), world_.rank, rounds);
  ShmHandle handle = local_.rank == 0 ? memory->create() : ShmHandle{};
  MPI_Bcast(&handle, sizeof handle, MPI_BYTE, 0, local_.handle);
  int all_mapped = memory->map(handle) ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &all_mapped, 1, MPI_INT, MPI_MIN, local_.handle);
  memory->close_file();
  return all_mapped == 1 ? std::move(memory) : nullptr;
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
