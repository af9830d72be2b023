#include "support/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

namespace distinit::test {
namespace {

Words on_this_host(const std::string& ranks) {
  if (!is_open_mpi()) return {DISTINIT_MPIEXEC, "-n", ranks};
  return {"env",
          "OMPI_ALLOW_RUN_AS_ROOT=1",
          "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
          "OMPI_MCA_pml=ob1",  // Probing for fabrics would take most of each test's time.
          "OMPI_MCA_btl_tcp_if_include=lo",
          "OMPI_MCA_oob_tcp_if_include=lo",
          "OMPI_MCA_mpi_yield_when_idle=1",
          DISTINIT_MPIEXEC,
          "--oversubscribe",
          "--bind-to",
          "none",
          "-n",
          ranks};
}

}  // namespace

Words mpirun(std::string_view layout) {
  std::string slots(layout.substr(0, layout.find(':')));
  if (slots.find('+') == std::string::npos) return on_this_host(slots);

  skip_without_hosts();
  std::ranges::replace(slots, '+', ',');
  Words words{"env", "MPIRUN=" DISTINIT_MPIEXEC, source_path("scripts/on-hosts"), slots};
  if (!layout.ends_with(":round-robin")) return words;
  return words + (is_open_mpi() ? Words{"--map-by", "node"} : Words{"-ppn", "1"});
}

Words torch_launcher(std::string layout, std::string_view kind) {
  skip_without_hosts();
  std::ranges::replace(layout, '+', ',');
  return {"env", fmt::format("TORCH_LAUNCH={}", kind),
          "MPIRUN=" + source_path("mpi_tests/support/torch-launcher"),
          source_path("scripts/on-hosts"), layout};
}

void skip_without_hosts() {
  static const Outcome probe = run({source_path("scripts/on-hosts"), "1", "true"}, {"MPIRUN=true"});
  if (probe.status != 0) skip("this machine cannot simulate hosts: " + probe.err);
}

std::string launcher_program() { return DISTINIT_MPIEXEC; }

bool is_open_mpi() {
  static const bool is_hydra = occurrences(run({DISTINIT_MPIEXEC, "--version"}).out, "HYDRA") > 0;
  return !is_hydra;
}

std::string product_program(std::string_view name) { return build_path("bin/").append(name); }

std::string test_program(std::string_view name) {
  return build_path("mpi_tests/bin/").append(name);
}

std::string source_path(std::string_view relative) {
  return fmt::format("{}/{}", DISTINIT_SOURCE_DIR, relative);
}

std::string build_path(std::string_view relative) {
  return fmt::format("{}/{}", DISTINIT_BINARY_DIR, relative);
}

std::string mpich_build_path(std::string_view relative) {
  std::string path = source_path("build/mpich/").append(relative);
  if (!std::filesystem::exists(path)) skip(path + " is missing; scripts/test builds it");
  return path;
}

std::string mock_folder(std::string_view name) {
  return build_path("mpi_tests/mocks/").append(name);
}

}  // namespace distinit::test
