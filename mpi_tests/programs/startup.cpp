// startup SCENARIO [distinit's flags]: one way to start a job. Each rank prints "key=value" words.

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <map>
#include <thread>

#include "collective/job.hpp"
#include "facts/thread_runtimes.hpp"
#include "show.hpp"

namespace {

using distinit::Context;
using distinit::dist_init;

int setter_calls = 0;

std::string variable_or_unset(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "unset";
}

float sum_of_ones(const Context& dist) {
  std::vector<float> ones(300000, 1);
  allreduce_sum(dist, ones);
  return ones.back();
}

void plain(const distinit::Flags& flags) {
  const Context& dist = dist_init(flags, {});
  show(fmt::format(
      "rank={} local={}/{} node={}/{} cross={}/{} host={} master={} seed={} visible={} "
      "warnings={} ordinal={} intra={}",
      dist.rank(), dist.local_rank(), dist.local_size(), dist.node_rank(), dist.node_count(),
      dist.cross_rank(), dist.cross_size(), dist.host(), dist.master_seed(), dist.seed(),
      variable_or_unset("CUDA_VISIBLE_DEVICES"), dist.warnings().size(),
      dist.gpus().empty() ? -1 : dist.gpus().front().ordinal, dist.intra_op_threads()));
}

void catches(const distinit::Flags& flags) {
  try {
    dist_init(flags, {});
  } catch (const distinit::Error& error) {
    show(fmt::format("caught: {} visible={}", error.what(),
                     variable_or_unset("CUDA_VISIBLE_DEVICES")));
    show(fmt::format("retried: size={}", dist_init({.seed = 1, .gpus = "none"}).size()));
  }
}

void retries_elsewhere(const distinit::Flags& /*flags*/) {
  try {
    dist_init({.gpus = "first"});
  } catch (const distinit::Error&) {
    dist_init({.seed = 1}, MPI_COMM_SELF);
  }
}

void defaults_to_cpu(const distinit::Flags& flags) {
  dist_init(flags, {.gpus = "none"});
  plain(flags);
}

void twice(const distinit::Flags& /*flags*/) {
  void* const openmp = dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL);
  void* const openblas = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
  const auto ask = [](void* library, const char* getter) {
    return reinterpret_cast<int (*)()>(dlsym(library, getter))();
  };
  const distinit::Options options{.seed = 1, .intra_op_threads = 3};
  const Context& first = dist_init(options);
  show(fmt::format("first: calls={} openmp={} openblas={} child={}", setter_calls,
                   ask(openmp, "omp_get_max_threads"), ask(openblas, "openblas_get_num_threads"),
                   variable_or_unset("OMP_NUM_THREADS")));
  show(fmt::format("reported: openblas={}", distinit::detail::runtime_thread_counts()["OpenBLAS"]));
  dist_init();
  dist_init(options);
  const Context& last = dist_init({.intra_op_threads = 5});
  show(fmt::format("last: calls={} openmp={} same={}", setter_calls,
                   ask(openmp, "omp_get_max_threads"), &first == &last));
}

void starts_in_threads(const distinit::Flags& flags) {
  std::array<const Context*, 4> seen{};
  {
    std::array<std::jthread, 3> others;
    for (std::size_t i = 0; i < others.size(); ++i)
      others[i] = std::jthread([&, i] { seen[i] = &dist_init(flags, {}); });
    seen.back() = &dist_init(flags, {});
  }
  show(fmt::format("same={} calls={} sum={}", std::ranges::count(seen, seen[0]), setter_calls,
                   sum_of_ones(*seen[0])));
}

void adopts(const distinit::Flags& /*flags*/) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  const float sum = sum_of_ones(dist_init({.seed = 1}, half));
  if (rank % 2 == 0) distinit::dist_finalize();
  MPI_Barrier(MPI_COMM_WORLD);
  show(fmt::format("world={} sum={}", rank, sum));
  MPI_Comm_free(&half);
  MPI_Finalize();
}

void finalizes(const distinit::Flags& flags) {
  const Context& dist = dist_init(flags, {});
  distinit::dist_finalize();
  distinit::dist_finalize();
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  try {
    barrier(dist);
  } catch (const distinit::Error& error) {
    show(fmt::format("ended={} {}", has_ended, error.what()));
  }
}

void logs(const distinit::Flags& flags) {
  distinit::set_log_handler([](distinit::LogLevel level, std::string_view message) {
    show(fmt::format("logged {}: {}", static_cast<int>(level), message));
  });
  dist_init(flags, {});
}

void forks_a_child(const distinit::Flags& flags) {
  const Context& dist = dist_init(flags, {});
  const pid_t child = fork();
  if (child == 0) std::exit(3);
  int status = 0;
  waitpid(child, &status, 0);
  show(fmt::format("child={} sum={}", WEXITSTATUS(status), sum_of_ones(dist)));
}

void lacks_shared_memory(const distinit::Flags& flags) {
  MPI_Init(nullptr, nullptr);
  const rlimit small_files{.rlim_cur = 1 << 20, .rlim_max = 1 << 20};
  setrlimit(RLIMIT_FSIZE, &small_files);
  const Context& dist = dist_init(flags, {});
  show(fmt::format("shared={} sum={}", distinit::detail::channel_of(dist).host_memory() != nullptr,
                   sum_of_ones(dist)));
  MPI_Finalize();
}

}  // namespace

// To distinit this program is one more thread runtime, and it counts the calls.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void MKL_Set_Num_Threads(int /*threads*/) { ++setter_calls; }

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const distinit::Flags flags(argc, argv);
  const std::map<std::string, void (*)(const distinit::Flags&)> scenarios{
      {"plain", plain},
      {"catches", catches},
      {"twice", twice},
      {"threads", starts_in_threads},
      {"adopts", adopts},
      {"finalizes", finalizes},
      {"logs", logs},
      {"retries-elsewhere", retries_elsewhere},
      {"defaults-to-cpu", defaults_to_cpu},
      {"forks", forks_a_child},
      {"lacks-shared-memory", lacks_shared_memory}};
  scenarios.at(argc > 1 ? argv[1] : "plain")(flags);
}
