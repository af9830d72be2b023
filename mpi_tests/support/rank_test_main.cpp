#include <distinit/distinit.hpp>
#include <iostream>
#include <sstream>

#include "support/session.hpp"

// Rank 0 always reports; the others only if they failed.
int main(int argc, char** argv) {
  using namespace std::chrono_literals;
  const auto& dist = distinit::dist_init({.seed = 42, .collective_timeout = 300s});

  const std::ostringstream report;
  std::streambuf* const terminal = std::cout.rdbuf(report.rdbuf());
  const int status = distinit::test::run_test_cases(argc, argv);
  std::cout.rdbuf(terminal);
  if (status != 0 || dist.rank() == 0) {
    std::cout << "rank " + std::to_string(dist.rank()) + ":\n" + report.str() << std::flush;
  }
  return status;
}
