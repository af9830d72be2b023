// launch LAYOUT PROGRAM [ARGS...]: runs a job as the tests do. A layout such as "2+1@c10d" names a
// kind of support/torch-launcher.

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
  const std::string layout = argv[1];
  const std::size_t at = layout.find('@');
  const Words launcher = at == std::string::npos
                             ? mpirun(layout)
                             : torch_launcher(layout.substr(0, at), layout.substr(at + 1));
  const Outcome outcome = run(launcher + Words(argv + 2, argv + argc), {}, std::chrono::minutes(9));
  std::cout << outcome.out;
  std::cerr << outcome.err;
  return outcome.status;
} catch (const std::exception& error) {
  std::cerr << "launch: " << error.what() << '\n';
  return 1;
}
