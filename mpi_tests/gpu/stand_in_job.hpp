#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "support/launch.hpp"
#include "support/scratch.hpp"

namespace distinit::test {

struct GpuOutcome : Outcome {
  /// A line "start", "destroy" or "abort" for each such call of NCCL, by any rank.
  std::string nccl_log;
};

/// Runs a probe on the stand-in GPUs. With the layout "" there is no launcher.
inline GpuOutcome run_probe(std::string_view layout, Words probe, const Words& variables = {}) {
  const ScratchFolder folder;
  const Words stand_ins{
      "env", "LD_LIBRARY_PATH=" + stand_in_folder("nvml") + ":" + stand_in_folder("cuda"),
      "STAND_IN_FOLDER=" + folder.path()};
  probe.front() = test_program(probe.front());
  const Words launcher = layout.empty() ? Words{} : mpirun(layout);
  const Outcome outcome = run(launcher + stand_ins + variables + probe);
  const std::string log = folder.path("nccl.log");
  return {outcome, std::filesystem::exists(log) ? read_file(log) : ""};
}

}  // namespace distinit::test
