#include "support/session.hpp"

int main(int argc, char** argv) { return distinit::test::run_test_cases(argc, argv); }
