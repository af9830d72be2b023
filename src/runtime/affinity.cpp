#include "runtime/affinity.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <cerrno>
#include <filesystem>
#include <set>
#include <utility>
#include <vector>

#include "facts/shared_library.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The ids of this process's threads, and 0 for the calling one in case /proc is missing.
std::set<pid_t> own_threads() {
  std::set<pid_t> threads{0};
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    threads.insert(parse_number<pid_t>(entry.path().filename().native()).value_or(0));
  }
  return threads;
}

}  // namespace

bool bind_all_threads(std::span<const int> cpus, Findings& findings) {
  std::vector<cpu_set_t> mask(cpus.back() / CPU_SETSIZE + 1);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());

  // A thread that has not moved yet may start another, so look again until there is no new one.
  constexpr int most_passes = 10;
  std::set<pid_t> moved;
  bool found_new = true;
  for (int pass = 0; pass < most_passes && std::exchange(found_new, false); ++pass) {
    for (const pid_t thread : own_threads()) {
      if (!moved.insert(thread).second) continue;
      found_new = true;
      if (sched_setaffinity(thread, bytes, mask.data()) == 0 || thread != 0) continue;
      findings.warnings.push_back(
          fmt::format("bind=cores: the system refuses CPUs {} ({}), so this rank is not bound",
                      format_ranges(cpus), system_message(errno)));
      return false;
    }
  }

  if (SharedLibrary::program().call("omp_get_num_places") > 0) {
    findings.warnings.emplace_back(
        "bind=cores: OpenMP will pin new threads to the places that it chose before dist_init(); "
        "unset OMP_PROC_BIND and OMP_PLACES, or bind first with distinit exec --mpi-program");
  }
  return true;
}

}  // namespace distinit::detail
