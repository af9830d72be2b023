#include "transport/connection.hpp"

#include <unistd.h>

#include <array>
#include <bitset>
#include <utility>

#include "facts/files.hpp"
#include "facts/processor.hpp"
#include "runtime/exchange.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

template <class Make>
Place made_by(Make make) {
  Place place;
  if (make(&place.comm) != MPI_SUCCESS) fail(ErrorKind::system, "MPI cannot make a communicator");
  MPI_Comm_rank(place.comm, &place.rank);
  MPI_Comm_size(place.comm, &place.size);
  // Start-up cannot go on without its own exchange, whatever the caller chose for the parent.
  MPI_Comm_set_errhandler(place.comm, MPI_ERRORS_ARE_FATAL);
  return place;
}

Roster exchange_roster(const Place& world, const Place& local, const Place& cross) {
  if (local.size == world.size) return {std::vector<int>(world.size), {host_name()}};

  // The first ranks of the hosts make up one cross communicator, in the order of their ranks.
  std::string names;
  if (local.rank == 0) {
    for (const std::string& name : all_gather_texts(host_name(), cross.comm)) names += name + '\0';
  }
  int node = cross.rank;
  MPI_Bcast(&node, 1, MPI_INT, 0, local.comm);
  broadcast_text(names, local.comm);

  Roster roster{.host_of = std::vector<int>(world.size), .host_names = {}};
  MPI_Allgather(&node, 1, MPI_INT, roster.host_of.data(), 1, MPI_INT, world.comm);
  names.pop_back();
  for (const std::string_view name : split(names, '\0')) roster.host_names.emplace_back(name);
  return roster;
}

bool is_oversubscribed(const Place& local) {
  std::bitset<1024> cpus;  // Higher numbers wrap around, which keeps the message short.
  for (const int cpu : allowed_cpus()) cpus.set(cpu % cpus.size());
  MPI_Allreduce(MPI_IN_PLACE, &cpus, sizeof cpus, MPI_BYTE, MPI_BOR, local.comm);
  return std::cmp_greater(local.size, cpus.count());
}

}  // namespace

bool start_mpi() {
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  if (has_ended != 0)
    fail_input("dist_init() was called after MPI_Finalize(), and MPI cannot start twice");
  if (is_mpi_running()) {
    if (needs_main_thread()) refuse_off_main_thread("dist_init()");
    return false;
  }

  int granted = 0;
  if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted) != MPI_SUCCESS) {
    fail(ErrorKind::system, "MPI_Init_thread failed");
  }
  return true;
}

bool is_mpi_running() {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  return has_started != 0 && has_ended == 0;
}

void remove_mpi_segments() {
  const std::string maps = read_system_file("/proc/self/maps");
  for (const std::string_view line : split(maps, '\n')) {
    for (const char* prefix : {" /dev/shm/vader_segment.", " /dev/shm/sm_segment."}) {
      const std::size_t at = line.find(prefix);
      if (at != std::string_view::npos) unlink(std::string(line.substr(at + 1)).c_str());
    }
  }
}

std::string mpi_name() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view all = text.data();
  std::string name;
  for (const char c : trimmed(all.substr(0, all.find_first_of(",\n")))) {
    const bool is_blank = c == ' ' || c == '\t';
    if (!is_blank || !name.ends_with(' ')) name += is_blank ? ' ' : c;
  }
  return name;
}

Connection::Connection(MPI_Comm parent)
    : parent_(parent),
      world_(made_by([&](MPI_Comm* comm) { return MPI_Comm_dup(parent, comm); })),
      local_(made_by([&](MPI_Comm* comm) {
        return MPI_Comm_split_type(world_.comm, MPI_COMM_TYPE_SHARED, world_.rank, MPI_INFO_NULL,
                                   comm);
      })),
      cross_(made_by([&](MPI_Comm* comm) {
        if (local_.size == world_.size) return MPI_Comm_dup(MPI_COMM_SELF, comm);
        return MPI_Comm_split(world_.comm, local_.rank, world_.rank, comm);
      })),
      private_(made_by([&](MPI_Comm* comm) { return MPI_Comm_dup(world_.comm, comm); })) {
  channel_.emplace(private_.comm, local_.comm, exchange_roster(world_, local_, cross_),
                   is_oversubscribed(local_), DISTINIT_VERSION_NUMBER);
}

void Connection::set_error_handler(MPI_Errhandler handler) const {
  for (const Place* place : {&world_, &local_, &cross_})
    MPI_Comm_set_errhandler(place->comm, handler);
}

void Connection::close() {
  for (Place* place : {&private_, &cross_, &local_, &world_}) MPI_Comm_free(&place->comm);
}

}  // namespace distinit::detail
