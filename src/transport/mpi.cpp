#include "transport/mpi.hpp"

#include <unistd.h>

#include <array>

#include "facts/files.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

int thread_level() {
  int level = 0;
  MPI_Query_thread(&level);
  return level;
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
  if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted) != MPI_SUCCESS) {
    fail(ErrorKind::system, "MPI_Init_thread failed; run distinit doctor with the same launcher");
  }
  return true;
}

void finalize_mpi() { MPI_Finalize(); }

/// MPI_Finalize first deletes the attributes of MPI_COMM_SELF.
void before_mpi_finalize(void (*hook)()) {
  const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* value, void* /*state*/) {
    reinterpret_cast<void (*)()>(value)();
    return int{MPI_SUCCESS};
  };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, reinterpret_cast<void*>(hook));
  MPI_Comm_free_keyval(&key);
}

bool has_mpi_started() {
  int has_started = 0;
  MPI_Initialized(&has_started);
  return has_started != 0;
}

bool is_mpi_running() {
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  return has_mpi_started() && has_ended == 0;
}

int mpi_world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

void remove_mpi_segments() {
  const std::string maps = read_system_file("/proc/self/maps");
  for (const std::string_view line : split(maps, '\n')) {
    for (const char* prefix :
         {" /dev/shm/vader_segment.", " /dev/shm/sm_segment.", " /dev/shm/mpich_shm_"}) {
      const std::size_t at = line.find(prefix);
      if (at != std::string_view::npos) unlink(std::string(line.substr(at + 1)).c_str());
    }
  }
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING + 1> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view all = text.data();
  return std::string(trimmed(all.substr(0, all.find_first_of(",\n"))));
}

std::string mpi_name() {
  std::string name;
  for (const char c : mpi_version()) {
    const bool is_blank = c == ' ' || c == '\t';
    if (!is_blank || !name.ends_with(' ')) name += is_blank ? ' ' : c;
  }
  return name;
}

bool has_mpich_abi() {
#ifdef MPICH_VERSION
  return true;
#else
  return false;
#endif
}

std::string mpi_error_text(int code) {
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return text.data();
}

int largest_mpi_tag() {
  constexpr int least_allowed = 32767;
  int* bound = nullptr;
  int is_set = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &is_set);
  return is_set != 0 ? *bound : least_allowed;
}

bool needs_main_thread() { return thread_level() < MPI_THREAD_SERIALIZED; }

bool allows_concurrent_calls() { return thread_level() == MPI_THREAD_MULTIPLE; }

void refuse_off_main_thread(std::string_view call) {
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  if (is_main != 0) return;
  refuse_call(
      "{} was called from another thread than the one that started MPI, which its thread level "
      "forbids; start MPI with MPI_THREAD_SERIALIZED or more",
      call);
}

MPI_Comm comm_from_handle(MPI_Fint handle) { return MPI_Comm_f2c(handle); }

MPI_Fint handle_of_comm(const Comm& comm) { return MPI_Comm_c2f(comm.handle); }

}  // namespace distinit::detail
