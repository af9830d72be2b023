#pragma once

#include <string>

#include "support/rank_lines.hpp"

namespace distinit::test {

/// Runs `distinit` after `launcher`, with four mock GPUs, and expects `status`.
inline Outcome run_distinit(const Words& launcher, const Words& arguments,
                            const Words& variables = {}, int status = 0) {
  const std::string mocks = mock_folder("nvml") + ':' + mock_folder("cuda");
  Outcome outcome = run(launcher + Words{product_program("distinit")} + arguments,
                        Words{"LD_LIBRARY_PATH=" + mocks} + variables);
  INFO(outcome);
  REQUIRE(outcome.status == status);
  return outcome;
}

/// The end of an `exec` command, whose program prints these variables for `column`.
inline Words showing(const Words& names) {
  std::string script = "echo rank=${OMPI_COMM_WORLD_RANK-$PMI_RANK}";
  for (const std::string& name : names) {
    script.append(" ").append(name).append("=${").append(name).append("-unset}");
  }
  return {"--", "sh", "-c", script};
}

}  // namespace distinit::test
