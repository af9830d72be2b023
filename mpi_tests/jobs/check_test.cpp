#include <filesystem>

#include "support/checking.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

Outcome check_planted(const std::string& fault, const Words& flags) {
  return run_check(Words{"--json", "--seed", "42"} + flags +
                   Words{"--", test_program("planted_fault"), fault});
}

void check_first_difference(const nlohmann::json& report, int step, const std::string& tensor,
                            const std::string& kind, const std::string& cause) {
  INFO(report.dump(2));
  CHECK(report["first_difference"]["step"] == step);
  CHECK(report["first_difference"]["tensor"] == tensor);
  CHECK(report["first_difference"]["kind"] == kind);
  CHECK(report["causes"].at(0)["kind"] == cause);
}

Outcome run_planted(const std::string& layout, const std::string& fault, const Words& variables) {
  return run(mpirun(layout) + Words{test_program("planted_fault"), fault},
             Words{"DISTINIT_SEED=42"} + variables);
}

TEST_CASE("the clean program passes, with a rank that has no leaf too") {
  const Outcome outcome = check_planted("", {"--layouts", "1,3,9"});
  const auto report = report_in(outcome, 0, "identical");
  REQUIRE(report["runs"].size() == 4);
  for (const auto& run : report["runs"]) {
    CHECK(run["trace"]["records"] == 20 * (2 * 8 + 2) + 8);
    CHECK(run["trace"]["settings"]["options.gpu_overflow"] == "share");
  }
  CHECK(report["runs"][3]["trace"]["ranks"] == 9);
  CHECK_THAT(outcome.err, contains("[2/4] layout 1 again"));
}

TEST_CASE("one flipped bit is traced to its step, tensor, rank and element") {
  const auto report = report_in(check_planted("flip", {"--layouts", "1,3"}), 1, "ranks_disagree");
  const auto& divergence = report["divergence"];
  CHECK(divergence["step"] == 7);
  CHECK(divergence["tensor"] == "weights");
  CHECK(divergence["ranks"] == nlohmann::json{1});
  CHECK(divergence["element"] == 17);
}

TEST_CASE("a flipped bit fails a job that has no trace, with one message") {
  const Outcome outcome = run_planted("3", "flip", {});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK(occurrences(outcome.err, "ranks disagree at step 7 on 'weights': rank 1") == 1);
}

TEST_CASE("a clock-seeded draw") {
  const auto report = report_in(check_planted("clock", {"--layouts", "1,2"}), 1, "does_not_repeat");
  check_first_difference(report, 3, "loss", "gross", "unseeded");
  CHECK(report["runs"][2]["verdict"] == "differs");
}

TEST_CASE("a rank-dependent shuffle") {
  const auto report =
      report_in(check_planted("shuffle", {"--layouts", "1,2"}), 1, "depends_on_layout");
  check_first_difference(report, 0, "inputs", "gross", "rank_dependent");
  CHECK_THAT(report["causes"].dump(), contains("draws the next batch inside a micro-batch"));
  CHECK(report["first_difference"]["leaf"] == 4);
  CHECK(report["first_difference"]["rank"] == 1);
}

TEST_CASE("a plain sum") {
  const auto report =
      report_in(check_planted("plain", {"--layouts", "1,2"}), 1, "depends_on_layout");
  check_first_difference(report, 0, "gradient", "rounding", "sum_order");
}

TEST_CASE("a difference that follows the thread count is blamed on it") {
  std::string launcher = "env DISTINIT_INTRA_OP_THREADS={ranks}";
  for (const std::string& word : mpirun("{ranks}")) launcher += " '" + word + "'";
  const ScratchFolder kept;
  const auto report = report_in(
      check_planted("threads", {"--layouts", "1,2", "--launcher", launcher, "--keep", kept.path()}),
      1, "depends_on_layout");
  check_first_difference(report, 0, "loss", "rounding", "threads");
  CHECK_THAT(report["causes"][0]["text"].get<std::string>(), contains("intra_op is 2, not 1"));
}

TEST_CASE("a difference that first appears at step 15") {
  const auto report =
      report_in(check_planted("late", {"--layouts", "1,2"}), 1, "depends_on_layout");
  CHECK(report["first_difference"]["step"] == 15);
  CHECK(report["first_difference"]["tensor"] == "weights");
}

TEST_CASE("a run that stops early") {
  const auto report =
      report_in(check_planted("early", {"--layouts", "1,2"}), 1, "depends_on_layout");
  check_first_difference(report, 12, "inputs", "missing", "stops_early");
}

TEST_CASE("a killed run leaves its whole steps") {
  const auto report = report_in(check_planted("killed", {"--layouts", "1,2"}), 2, "failed_to_run");
  CHECK(report["first_difference"]["step"] == 12);
  CHECK(report["runs"][2]["trace"]["records"] == 12 * 18);
  CHECK(report["runs"][2]["trace"]["finished"] == false);
}

TEST_CASE("a run that fails on all ranks leaves an unfinished trace") {
  const ScratchFolder folder;
  const std::string fault = GENERATE("exits", "throws");
  REQUIRE(run_planted("2", fault, {"DISTINIT_TRACE=" + folder.path()}).status != 0);
  const auto report =
      report_in(run({product_program("distinit"), "diff", "--json", folder.path(), folder.path()}),
                2, "incomplete");
  CHECK(report["runs"][0]["trace"]["records"] == 12 * 18);
}

TEST_CASE("runs without a seed do not repeat, and are told why") {
  const auto report =
      report_in(run_check({"--json", "--layouts", "1", "--", test_program("planted_fault")}), 1,
                "does_not_repeat");
  CHECK(report["causes"].at(0)["kind"] == "seed");
}

TEST_CASE("a run that records nothing is an error, whatever an earlier check left") {
  const ScratchFolder kept;
  const Words flags{"--layouts", "1", "--keep", kept.path()};
  report_in(check_planted("", flags), 0, "identical");
  const auto report = report_in(check_planted("silent", flags), 2, "failed_to_run");
  CHECK_THAT(report["summary"].get<std::string>(), contains("recorded nothing"));
  CHECK(report["runs"][1]["verdict"] == "not_run");
}

TEST_CASE("a launcher that starts another number of ranks is no pass") {
  const ScratchFolder kept;
  const auto report = report_in(check_planted("", {"--layouts", "1,2", "--launcher",
                                                   "env IGNORED={ranks}", "--keep", kept.path()}),
                                2, "failed_to_run");
  CHECK_THAT(report["summary"].get<std::string>(), contains("layout 2: it ran on layout 1"));
}

TEST_CASE("every job of a run is compared") {
  const ScratchFolder kept;
  const auto check_jobs = [&](const std::string& faults) {
    return run_check(Words{"--json", "--seed", "42", "--layouts", "1", "--keep", kept.path(),
                           "--launcher", "env IGNORED={ranks}", "--", "sh", "-c",
                           "for fault in " + faults + R"(; do "$@" "$fault"; done)", "sh"} +
                     mpirun("1") + Words{test_program("planted_fault")});
  };
  CHECK_THAT(
      report_in(check_jobs("clock none"), 1, "does_not_repeat")["summary"].get<std::string>(),
      contains("step 3") && contains("in job 1 of 2"));
  // The traces that the first check has left in the folder are not this one's.
  report_in(check_jobs("none none"), 0, "identical");
}

TEST_CASE("the program's arguments get past mpirun unchanged") {
  const ScratchFolder folder;
  const Words odd{":",     "",  "--mca",      "a b", "\"q\"", "it's",
                  "$HOME", "*", "two\nlines", "--",  "--seed"};
  const Outcome outcome = run_check(Words{"--layouts", "1", "--output", folder.path("out"),
                                          "--keep", folder.path("kept"), "--", "sh", "-c",
                                          R"(printf '[%s]' "$@" >"$0")", folder.path("out")} +
                                    odd);
  INFO(outcome);
  CHECK(outcome.status == 0);
  std::string expected;
  for (const std::string& word : odd) expected += "[" + word + "]";
  CHECK(read_file(folder.path("kept/1-layout-1/output")) == expected);
}

TEST_CASE("a trace holds listed variables only, and spares the one before it") {
  const ScratchFolder folder;
  const Words variables{"DISTINIT_TRACE=" + folder.path("new/folder"), "MKL_CBWR=AVX2",
                        "API_TOKEN=hunter2"};
  for (const char* layout : {"1", "2"}) REQUIRE(run_planted(layout, "", variables).status == 0);
  const std::string trace = read_file(folder.path("new/folder/trace.jsonl"));
  const auto header = nlohmann::json::parse(trace.substr(0, trace.find('\n')));
  CHECK(header["seed"] == "42");
  CHECK(header["layout"] == "2");
  CHECK(header["groups"][0]["variables"]["MKL_CBWR"] == "AVX2");
  CHECK_THAT(header["groups"][0]["libraries"]["program"].get<std::string>(),
             contains("planted_fault"));
  CHECK(occurrences(trace, "hunter2") == 0);
  report_in(run({product_program("distinit"), "diff", "--json",
                 folder.path("new/folder/trace.jsonl.1"), folder.path("new/folder")}),
            0, "identical");
}

TEST_CASE("a trace that cannot be written fails the job") {
  const ScratchFolder folder;
  std::filesystem::create_symlink("/dev/full", folder.path("trace.jsonl"));
  const std::string not_a_folder = folder.write("file", "");
  for (const auto& [trace, reason] :
       {std::pair(folder.path(), "No space left"), std::pair(not_a_folder, "Not a directory")}) {
    const Outcome outcome = run_planted("3", "", {"DISTINIT_TRACE=" + trace});
    INFO(outcome);
    CHECK((outcome.status != 0 && !outcome.timed_out));
    CHECK(occurrences(outcome.err, "cannot write the trace") == 1);
    CHECK_THAT(outcome.err, contains(reason));
  }
}

TEST_CASE("the first NaN is reported once, and does not fail the job") {
  const Outcome outcome = run_planted("2", "nan", {});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK(occurrences(
            outcome.err,
            "NaN or infinity at step 9 in 'weights': 1 element, the first being element 5") == 1);
  CHECK(occurrences(outcome.err, "in 'weights'") == 1);
}

}  // namespace
}  // namespace distinit::test
