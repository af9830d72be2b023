// `diff` on made-up traces of `check --torch`.

#include <fmt/format.h>

#include "made_up_traces.hpp"

namespace distinit::test {
namespace {

/// Two steps of one parameter on each rank, in format 2. Every later release must read it.
std::string traced_run(int ranks) {
  std::string text = fmt::format(
      R"({{"type":"header","format":2,"writer":"tracer","sketches":true,"ranks":{0},"layout":"{0}","options":{{}},"groups":[]}})"
      "\n",
      ranks);
  for (const int step : {0, 1}) {
    const auto add = [&](std::string_view type, int call, int rank, const std::string& members) {
      text += fmt::format(R"({{"type":"{0}","step":{1},"call":{2},"leaf":{3},"rank":{3},{4}}})"
                          "\n",
                          type, step, call, rank, members);
    };
    for (int call = 0; const char* role : {"initial weights", "gradients", "weights"}) {
      // Another number of ranks gives other bits.
      for (int rank = 0; rank < ranks; ++rank) {
        add("tensor", call, rank,
            fmt::format(R"("name":"{}/w","digest":{},"sketch":[5,3,4,0.0{}{}])", role,
                        call == 0 ? 1 : 100 * ranks + 10 * step + call, step, call));
      }
      ++call;
    }
    for (int rank = 0; rank < ranks; ++rank) {
      add("step", 3, rank,
          fmt::format(R"("learning_rates":[0.5],"samples":[{}])",
                      ranks == 1 ? "7,8" : std::to_string(7 + rank)));
    }
  }
  return text + fmt::format(R"({{"type":"end","records":{}}})", 6 * ranks) + "\n";
}

TEST_CASE("traced steps that differ by rounding pass only with a tolerance") {
  report_in(diff_texts(traced_run(2), traced_run(2)), 0, "identical");
  const auto report = report_in(diff_texts(traced_run(1), traced_run(2)), 1, "differs");
  CHECK(report["first_difference"] ==
        nlohmann::json{{"step", 0}, {"tensor", "gradients/w"}, {"rank", 0}});
  CHECK(report["causes"][0]["kind"] == "sum_order");
  CHECK(report["runs"][1]["steps"]["count"] == 2);
  report_in(diff_texts(traced_run(1), traced_run(2), {"--json", "--tolerance=1e-4"}), 0,
            "within_tolerance");
}

TEST_CASE("each mistake in traced steps gets its cause") {
  using Changes = std::vector<std::pair<std::string, std::string>>;
  const std::pair<std::string, std::string> other_gradient{"5,3,4,0.011", "5,4,3,0.011"};
  const auto [kind, changes] = GENERATE_REF(table<std::string, Changes>({
      {"unsummed_gradient",
       {{R"(1,"name":"gradients/w","digest":211)", R"(1,"name":"gradients/w","digest":9)"}}},
      {"initial_weights", {{"5,3,4,0.000", "5,4,3,0.000"}}},
      {"loss_scale", {{"5,3,4,0.011", "10,6,8,0.022"}}},
      {"update", {{"[0.5]", "[1]"}}},
      {"update", {{"5,3,4,0.012", "5,4,3,0.012"}}},
      {"not_finite", {{"5,3,4,0.012", "null,3,4,0.012"}}},
      {"repeated_sample", {other_gradient, {"[8]", "[7]"}}},
      {"other_samples", {other_gradient, {"[8]", "[9]"}}},
      {"grown_rounding", {{"0.001]", "0.0014]"}, {"0.011]", "0.013]"}}},
      {"rank_dependent", {other_gradient}},
  }));
  std::string text = traced_run(2);
  for (const auto& [old_part, new_part] : changes) text = with_replaced(text, old_part, new_part);
  const auto report =
      report_in(diff_texts(traced_run(1), text, {"--json", "--tolerance=1e-4"}), 1, "differs");
  CHECK(report["causes"][0]["kind"] == kind);
}

TEST_CASE("a rank that diverges is found whichever traced run is the reference") {
  // Both ranks get the digests of the run on one rank.
  const std::string alike = with_replaced(traced_run(2), R"("digest":2)", R"("digest":1)");
  report_in(diff_texts(alike, traced_run(1)), 0, "identical");
  const std::string diverged =
      with_replaced(alike, R"(1,"name":"weights/w","digest":112,"sketch":[5,3,4)",
                    R"(1,"name":"weights/w","digest":9,"sketch":[5,4,3)");
  for (const Words& flags : {Words{"--json"}, Words{"--json", "--tolerance=1e-4"}}) {
    report_in(diff_texts(diverged, traced_run(1), flags), 1, "differs");
    report_in(diff_texts(traced_run(1), diverged, flags), 1, "differs");
  }
}

TEST_CASE("a traced run that lacks a step is never within the tolerance") {
  const std::string whole = traced_run(1);
  const std::string shorter =
      whole.substr(0, whole.find(R"({"type":"tensor","step":1)")) + R"({"type":"end","records":3})";
  const auto report =
      report_in(diff_texts(whole, shorter, {"--json", "--tolerance=0.5"}), 1, "differs");
  CHECK(report["causes"][0]["kind"] == "stops_early");
}

TEST_CASE("diff refuses traces that it cannot measure or match") {
  CHECK_THAT(diff_texts(traced_run(1), plain_trace(1)).err, contains("--torch"));
  CHECK_THAT(diff_texts(plain_trace(1), plain_trace(1), {"--tolerance=1e-4"}).err,
             contains("--tolerance needs"));
  const std::string bad_rank = with_replaced(traced_run(1), R"("rank":0)", R"("rank":1)");
  CHECK_THAT(diff_texts(bad_rank, bad_rank).err, contains(R"("rank" has a wrong value)"));
  const std::string bad_name = with_replaced(traced_run(1), "gradients/w", "buffers/w");
  CHECK_THAT(diff_texts(bad_name, bad_name).err, contains(R"("name" has an unknown prefix)"));
  const std::string last_batch = with_replaced(
      traced_run(1), R"({"type":"end","records":6})",
      R"({"type":"tensor","step":2,"call":0,"leaf":0,"rank":0,"name":"batch 2 of loader pass 0","digest":1})"
      "\n"
      R"({"type":"end","records":7})");
  CHECK_THAT(diff_texts(last_batch, last_batch, {"--from-step=2"}).err,
             contains("nothing to compare"));
}

}  // namespace
}  // namespace distinit::test
