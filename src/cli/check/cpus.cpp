// Finds QEMU and the CPUs that `check --cpus` asks it to emulate.

#include "cli/check/cpus.hpp"

#include <algorithm>
#include <sstream>

#include "cli/check/files.hpp"
#include "launch/program.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

constexpr Seconds emulator_time_limit{60};
constexpr std::size_t max_cpu_list_bytes = std::size_t{1} << 20U;

std::string require_emulator(const detail::Environment& environment) {
  for (const char* name : {"qemu-x86_64", "qemu-x86_64-static"}) {
    if (const auto path = find_program(name, environment); !path.empty()) return absolute(path);
  }
  detail::fail_input(
      "--cpus needs the emulator qemu-x86_64, which is not on PATH; install QEMU 7.2 or later for "
      "user mode (on Debian and Ubuntu, the package qemu-user)");
}

/// Finds `name` in QEMU's list of CPUs in any letter case, since QEMU itself is case-sensitive.
std::string as_spelled_in(const std::string& list, std::string_view name) {
  std::istringstream words(list);
  for (std::string word; words >> word;) {
    if (detail::lower_case(word) == detail::lower_case(name)) return word;
  }
  return std::string(name);
}

}  // namespace

std::vector<Cpu> emulated_cpus(std::string_view list, Supervisor& supervisor,
                               const std::filesystem::path& log) {
  const detail::Environment environment = detail::read_environment();
  std::vector<Cpu> cpus;
  for (const std::string_view item : detail::split(list, ',')) {
    const std::string_view given = detail::trimmed(item);
    if (detail::lower_case(given) == "native") continue;
    const std::string qemu = require_emulator(environment);
    supervisor.run({{qemu, "-cpu", "help"}, environment}, log, emulator_time_limit);
    const std::string name = as_spelled_in(end_of_file(log, max_cpu_list_bytes), given);
    // Without check=off, QEMU warns of each feature that it lacks, once for each thread.
    Cpu cpu{name, {qemu, "-cpu", name + ",check=off"}};
    std::vector<std::string> trial = cpu.emulator;
    trial.emplace_back("/bin/true");
    if (supervisor.run({trial, environment}, log, emulator_time_limit).status != 0) {
      detail::fail_input(
          "--cpus: {} cannot be emulated ({}); give names such as native,Haswell,EPYC-Rome. "
          "'qemu-x86_64 -cpu help' lists them all",
          detail::in_quotes(given),
          detail::in_quotes(detail::trimmed(end_of_file(log, /*bytes=*/4096))));
    }
    if (std::ranges::count(cpus, name, &Cpu::name) == 0) cpus.push_back(std::move(cpu));
  }
  return cpus;
}

}  // namespace distinit::cli
