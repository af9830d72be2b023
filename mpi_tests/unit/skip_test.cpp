#include "support/catch.hpp"
#include "support/launch.hpp"

namespace distinit::test {
namespace {

TEST_CASE("a case that fails", "[.fails]") { FAIL("planted"); }

TEST_CASE("a case that skips", "[.skips]") { skip("for a reason"); }

TEST_CASE("a case that passes", "[.passes]") { SUCCEED(); }

TEST_CASE("a skip is listed, and hides neither a failure nor the later cases") {
  const std::string self = test_program("unit_tests");
  const Outcome skipped = run({self, "[skips],[passes]"});
  CHECK(skipped.status == skipped_status);
  CHECK_THAT(skipped.out, contains("'a case that skips': for a reason") && contains("1 assertion"));
  CHECK(run({self, "[fails],[skips]"}).status == 1);
  CHECK(run({self, "[passes]"}).status == 0);
}

}  // namespace
}  // namespace distinit::test
