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

inline Words mock_variables(const ScratchFolder& folder) {
  return {"LD_LIBRARY_PATH=" + mock_folder("nvml") + ":" + mock_folder("cuda"),
          "MOCK_FOLDER=" + folder.path()};
}

/// Runs a probe on the mock GPUs.
inline GpuOutcome run_probe(std::string_view layout, Words probe, const Words& variables = {}) {
  const ScratchFolder folder;
  const Words mocks = Words{"env"} + mock_variables(folder);
  probe.front() = test_program(probe.front());
  const Outcome outcome = run(mpirun(layout) + mocks + variables + probe);
  const std::string log = folder.path("nccl.log");
  return {outcome, std::filesystem::exists(log) ? read_file(log) : ""};
}

}  // namespace distinit::test
