// launch LAYOUT PROGRAM [ARGS...]: runs a job as the tests do.

#include <cstdlib>
#include <exception>
#include <iostream>

#include "support/launch.hpp"

void distinit::test::skip(std::string_view reason) {
  std::cout << "skipped: " << reason << '\n';
  std::exit(skipped_status);
}

int main(int argc, char** argv) try {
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
} catch (const std::exception& error) {
  std::cerr << "launch: " << error.what() << '\n';
  return 1;
}
