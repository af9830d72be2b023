// Finds which CPUs this process may use, and what kind of CPU they are.

#include "facts/processor.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <set>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "facts/cgroup.hpp"
#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

std::set<int> affinity_mask() {
  // One cpu_set_t holds 1024 CPUs, and the kernel refuses a mask smaller than its own.
  std::vector<cpu_set_t> mask(1);
  const auto bytes = [&] { return mask.size() * sizeof(cpu_set_t); };
  while (sched_getaffinity(0, bytes(), mask.data()) != 0) {
    if (errno != EINVAL || mask.size() > 1024) return {0};
    mask.resize(2 * mask.size());
  }
  std::set<int> cpus;
  for (std::size_t cpu = 0; cpu < 8 * bytes(); ++cpu) {
    if (CPU_ISSET_S(cpu, bytes(), mask.data())) cpus.insert(static_cast<int>(cpu));
  }
  return cpus;
}

/// Identifies the core of a hardware thread by the lowest hardware thread on that core.
int core_of(int cpu) {
  const std::string siblings = read_system_file(
      fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
  return parse_number<int>(siblings.substr(0, siblings.find_first_of(",-\n"))).value_or(cpu);
}

utsname system_names() {
  utsname names{};
  uname(&names);
  return names;
}

}  // namespace

std::set<int> openmp_place_cpus(const SharedLibrary& library) {
  auto* const list_place = library.find<void(int, int*)>("omp_get_place_proc_ids");
  if (list_place == nullptr) return {};
  std::set<int> cpus;
  const int places = library.call("omp_get_num_places");
  for (int place = 0; place < places; ++place) {
    std::vector<int> members(std::max(0, library.call("omp_get_place_num_procs", place)));
    list_place(place, members.data());
    cpus.insert(members.begin(), members.end());
  }
  return cpus;
}

std::vector<int> allowed_cpus() {
  std::set<int> cpus = affinity_mask();
  const Environment environment = read_environment();
  // With one of these variables, OpenMP has pinned the main thread before main(). The original mask
  // is then the union of OpenMP's places.
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}) {
    if (variable(environment, name)) cpus.merge(openmp_place_cpus(SharedLibrary::program()));
  }
  return {cpus.begin(), cpus.end()};
}

CpuFacts read_cpu_facts(const Environment& environment) {
  CpuFacts facts{.cpus = allowed_cpus(),
                 .machine_cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)),
                 .quotas = read_cpu_quotas(),
                 .omp_num_threads = variable(environment, "OMP_NUM_THREADS")};
  for (const int cpu : facts.cpus) facts.cores.push_back(core_of(cpu));
  return facts;
}

std::string processor_model() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    // x86, Arm and POWER.
    if (line.starts_with("model name") || line.starts_with("CPU part") ||
        line.starts_with("cpu\t")) {
      return std::string(trimmed(std::string_view(line).substr(line.find(':') + 1)));
    }
  }
  return system_names().machine;
}

std::string instruction_set() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return "x86-64 AVX-512";
  if (__builtin_cpu_supports("avx2")) return "x86-64 AVX2";
  return __builtin_cpu_supports("avx") ? "x86-64 AVX" : "x86-64 SSE";
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_SVE) != 0 ? "aarch64 SVE" : "aarch64 NEON";
#else
  return system_names().machine;
#endif
}

#ifdef __x86_64__
std::string cpu_kind() {
  // Tests a feature bit of CPUID leaf 7. /proc/cpuinfo would show the real CPU under an emulator.
  const auto has = [](unsigned subleaf, std::size_t in_register, unsigned bit) {
    std::array<unsigned, 4> found{};
    __get_cpuid_count(7, subleaf, &found[0], &found[1], &found[2], &found[3]);
    return (found[in_register] >> bit & 1U) != 0;
  };
  constexpr std::size_t eax = 0;
  constexpr std::size_t edx = 3;
  const bool has_bf16 = has(/*subleaf=*/1, eax, /*bit=*/5);
  const bool has_fp16 = has(/*subleaf=*/0, edx, /*bit=*/23);
  const bool has_amx = has(/*subleaf=*/0, edx, /*bit=*/24);
  const char* const other_maker = __builtin_cpu_is("amd") ? "AMD " : "";
  return fmt::format("{}{}{}{}{}, {} KiB L1, {} KiB L2",
                     __builtin_cpu_is("intel") ? "Intel " : other_maker, instruction_set(),
                     has_bf16 ? " BF16" : "", has_fp16 ? " FP16" : "", has_amx ? " AMX" : "",
                     sysconf(_SC_LEVEL1_DCACHE_SIZE) / 1024, sysconf(_SC_LEVEL2_CACHE_SIZE) / 1024);
}

bool has_avx2_and_fma() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#else
std::string cpu_kind() { return fmt::format("{}, {}", instruction_set(), processor_model()); }

bool has_avx2_and_fma() { return false; }
#endif

std::string host_name() { return system_names().nodename; }

std::string boot_id() {
  return std::string(trimmed(read_system_file("/proc/sys/kernel/random/boot_id")));
}

}  // namespace distinit::detail
