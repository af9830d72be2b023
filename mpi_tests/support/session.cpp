#define CATCH_CONFIG_RUNNER
#include "support/session.hpp"

#include <cstdlib>

#include "support/catch.hpp"

namespace distinit::test {

int run_test_cases(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", /*replace=*/0);
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}

}  // namespace distinit::test
