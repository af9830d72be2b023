#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "support/catch.hpp"
#include "support/launch.hpp"

namespace distinit::test {

/// Runs `distinit check`, with the launcher's traffic on loopback and no probing for fabrics.
inline Outcome run_check(const Words& arguments, const Words& variables = {}) {
  return run(Words{product_program("distinit"), "check"} + arguments,
             Words{"OMPI_MCA_pml=ob1", "OMPI_MCA_btl_tcp_if_include=lo",
                   "OMPI_MCA_oob_tcp_if_include=lo"} +
                 variables);
}

/// The JSON report of `outcome`, which must have this exit status and verdict.
inline nlohmann::json report_in(const Outcome& outcome, int status, const std::string& verdict) {
  INFO(outcome);
  REQUIRE(outcome.status == status);
  auto report = nlohmann::json::parse(outcome.out);
  REQUIRE(report["verdict"] == verdict);
  return report;
}

}  // namespace distinit::test
