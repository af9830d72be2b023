// launch LAYOUT PROGRAM [ARGS...]: runs a job as the tests do.

#include <iostream>

#include "support/launch.hpp"

int main(int argc, char** argv) {
  using namespace distinit::test;
  if (argc < 3) {
    std::cerr << "usage: launch LAYOUT PROGRAM [ARGS...]\n";
    return 2;
  }
  const Outcome outcome =
      run(mpirun(argv[1]) + Words(argv + 2, argv + argc), {}, std::chrono::minutes(9));
  std::cout << outcome.out;
  std::cerr << outcome.err;
  return outcome.status;
}
