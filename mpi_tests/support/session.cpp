#define CATCH_CONFIG_RUNNER
#include "support/session.hpp"

#include <atomic>
#include <cstdlib>
#include <iostream>

#include "support/catch.hpp"
#include "support/skip.hpp"

namespace distinit::test {
namespace {

std::atomic<bool> has_skipped = false;

}  // namespace

void skip(std::string_view reason) {
  has_skipped = true;
  std::cout << "skipped '" << Catch::getResultCapture().getCurrentTestName() << "': " << reason
            << '\n';
  // Catch2 2 cannot skip. This is how REQUIRE leaves a case, and by itself it records no failure.
  throw Catch::TestFailureException();
}

int run_test_cases(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", /*replace=*/0);
  Catch::Session session;
  // CTest selects the cases of NAME_test.cpp by the tag [#NAME_test].
  session.configData().filenamesAsTags = true;
#if !__has_include(<catch2/catch_test_macros.hpp>)
  // Catch2 2 would otherwise pass when the filter matches no case.
  session.configData().warnings = Catch::WarnAbout::NoTests;
#endif
  if (session.run(argc, argv) != 0) return 1;
  return has_skipped ? skipped_status : 0;
}

}  // namespace distinit::test
