// thread_pools SCENARIO LIBRARY [distinit's flags]: loads a thread runtime before dist_init().
//   openmp       prints the CPUs that its workers and a forked child may use
//   used-openmp  the same, where the runtime has been used already
//   blas         prints the count that the library's `threads` variable then holds

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <distinit/context.hpp>
#include <mutex>
#include <set>

#include "facts/processor.hpp"
#include "support/text.hpp"

namespace {

using distinit::detail::allowed_cpus;
using distinit::detail::SharedLibrary;

struct Seen {
  std::mutex mutex;
  std::set<int> cpus;
};

void note_cpus(void* data) {
  Seen& seen = *static_cast<Seen*>(data);
  const std::scoped_lock lock(seen.mutex);
  for (const int cpu : allowed_cpus()) seen.cpus.insert(cpu);
}

void show_openmp(const distinit::Context& dist, const SharedLibrary& openmp) {
  Seen seen;
  openmp.find<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel")(note_cpus, &seen,
                                                                                 0, 0);
  const pid_t child = fork();
  if (child == 0) _exit(allowed_cpus() == dist.cpus() ? 0 : 1);
  int status = 0;
  waitpid(child, &status, 0);
  fmt::print("rank={} planned={} workers={} child={} warnings={}\n", dist.rank(),
             distinit::detail::format_ranges(dist.cpus()),
             distinit::detail::format_ranges(std::vector(seen.cpus.begin(), seen.cpus.end())),
             status == 0 ? "bound" : "escaped", dist.warnings().size());
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const distinit::Flags flags(argc, argv);
  const std::string scenario = argv[1];
  void* const handle = dlopen(argv[2], RTLD_NOW | RTLD_GLOBAL);
  if (handle == nullptr) return 3;
  const SharedLibrary library = SharedLibrary::load(argv[2]);
  if (scenario == "used-openmp") library.call("omp_get_max_threads");
  const distinit::Context& dist = distinit::dist_init(flags, {.seed = 1});
  if (scenario == "blas") {
    fmt::print("threads={}\n", *static_cast<int*>(dlsym(handle, "threads")));
  } else {
    show_openmp(dist, library);
  }
}
