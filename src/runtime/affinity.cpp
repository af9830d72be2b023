// Applies the option bind=cores: moves all threads of this process, including OpenMP's, to its
// CPUs.

#include "runtime/affinity.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <set>
#include <utility>
#include <vector>

#include "facts/processor.hpp"
#include "facts/thread_runtimes.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using RunParallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct CpuMask {
  std::vector<cpu_set_t> sets;

  [[nodiscard]] std::size_t bytes() const { return sets.size() * sizeof(cpu_set_t); }
  [[nodiscard]] bool apply_to(pid_t thread) const {
    return sched_setaffinity(thread, bytes(), sets.data()) == 0;
  }
};

CpuMask mask_of(std::span<const int> cpus) {
  CpuMask mask{std::vector<cpu_set_t>(cpus.back() / CPU_SETSIZE + 1)};
  for (const int cpu : cpus) CPU_SET_S(cpu, mask.bytes(), mask.sets.data());
  return mask;
}

/// LLVM's OpenMP puts its old mask back in a forked child, such as a data loader's worker. Our fork
/// handler is registered later, so it runs after OpenMP's.
void bind_forked_children(std::span<const int> cpus) {
  immortal<CpuMask>() = mask_of(cpus);
  pthread_atfork(nullptr, nullptr,
                 [] { static_cast<void>(immortal<CpuMask>().apply_to(/*thread=*/0)); });
}

std::string pinning_warning() {
  const Environment environment = read_environment();
  std::vector<std::string_view> set;
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}) {
    if (variable(environment, name)) set.emplace_back(name);
  }
  return fmt::format(
      "bind=cores: OpenMP will pin new threads to the places that it chose before dist_init(); {}, "
      "or bind first with distinit exec --mpi-program",
      set.empty() ? "turn its binding off" : fmt::format("unset {}", fmt::join(set, " and ")));
}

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
  const CpuMask mask = mask_of(cpus);

  // A thread that has not moved yet may start another, so look again until there is no new one.
  constexpr int max_passes = 10;
  std::set<pid_t> moved;
  bool found_new = true;
  for (int pass = 0; pass < max_passes && std::exchange(found_new, false); ++pass) {
    for (const pid_t thread : own_threads()) {
      if (!moved.insert(thread).second) continue;
      found_new = true;
      if (mask.apply_to(thread) || thread != 0) continue;
      findings.warnings.push_back(
          fmt::format("bind=cores: the system refuses CPUs {} ({}), so this rank is not bound",
                      format_ranges(cpus), system_message(errno)));
      return false;
    }
  }
  return true;
}

void bind_openmp(std::span<const int> cpus, int threads, Findings& findings) {
  bool pins = false;
  bool has_started_workers = false;
  for (const SharedLibrary& library : libraries_with_threads()) {
    if (std::ranges::includes(cpus, openmp_place_cpus(library))) continue;
    if (library.call("omp_get_proc_bind") > 0) {
      pins = true;
    } else if (auto* const parallel = library.find<RunParallel>("GOMP_parallel")) {
      // LLVM's and Intel's runtimes give each new worker the mask that they saw at their first use.
      // They keep their workers, so it is enough to have them started now, and move them once.
      parallel([](void* /*unused*/) {}, nullptr, static_cast<unsigned>(threads), /*flags=*/0);
      has_started_workers = true;
    }
  }
  if (has_started_workers && bind_all_threads(cpus, findings)) bind_forked_children(cpus);
  if (pins) findings.warnings.push_back(pinning_warning());
}

}  // namespace distinit::detail
