// `distinit check` and `distinit diff` on the real trainer.

#include "licenses.hpp"
#include "support/checking.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

Outcome check_trainer(const Words& flags, const std::string& sum) {
  return run_check(Words{"--json", "--seed", "42", "--gpus", "none"} + flags +
                   Words{"--", product_program("distinit-train"), "--data", license("GPL-3"),
                         "--steps", "2", "--sum", sum});
}

TEST_CASE("check finds the trainer's plain sum in the first gradients") {
  const auto report =
      report_in(check_trainer({"--layouts", "1,2"}, "plain"), 1, "depends_on_layout");
  CHECK(report["first_difference"]["step"] == 1);
  CHECK_THAT(report["first_difference"]["tensor"].get<std::string>(), contains("gradients/"));
  CHECK(report["first_difference"]["kind"] == "rounding");
  CHECK(report["causes"].at(0)["kind"] == "sum_order");
}

TEST_CASE("the trainer passes on ranks and hosts, and diff blames another thread count", "[long]") {
  skip_without_hosts();
  const ScratchFolder one;
  const ScratchFolder two;
  report_in(check_trainer({"--layouts", "1,2,3,2+1", "--keep", one.path()}, "tree"), 0,
            "identical");
  // Whether such runs repeat is up to LibTorch; the first leaves its trace either way.
  CHECK(check_trainer({"--layouts", "1", "--intra-op-threads", "2", "--keep", two.path()}, "tree")
            .status < 2);
  const auto report = report_in(run({product_program("distinit"), "diff", "--json",
                                     one.path("1-layout-1"), two.path("1-layout-1")}),
                                1, "differs");
  CHECK(report["first_difference"]["step"] == 1);
  CHECK(report["causes"].at(0)["kind"] == "threads");
}

}  // namespace
}  // namespace distinit::test
