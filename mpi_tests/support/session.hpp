#pragma once

namespace distinit::test {

/// Runs the test cases that the command line picks, and returns the exit status.
int run_test_cases(int argc, char** argv);

}  // namespace distinit::test
