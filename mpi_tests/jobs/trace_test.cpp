#include <filesystem>
#include <future>

#include "support/checking.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

Outcome run_traced(const Words& launcher, const Words& use, const std::string& folder) {
  return run(launcher + Words{test_program("audit_uses")} + use,
             {"DISTINIT_TRACE=" + folder, "DISTINIT_COLLECTIVE_TIMEOUT=60"});
}

/// The traces are whole and alike. Returns the number of their records.
int records_in_both(const std::string& first, const std::string& second) {
  const Outcome diff = run({product_program("distinit"), "diff", "--json", first, second});
  return report_in(diff, 0, "identical")["runs"][0]["trace"]["records"];
}

int records_in(const std::string& trace) { return records_in_both(trace, trace); }

TEST_CASE("a traced job ends normally if only one rank makes an Audit") {
  const ScratchFolder folder;
  const Outcome job = run_traced(mpirun("3"), {"on-rank", GENERATE("0", "2")}, folder.path());
  INFO(job);
  CHECK(job.status == 0);
  CHECK(job.err.empty());
  CHECK(records_in(folder.path()) == 1);
}

TEST_CASE("a job without an Audit leaves the trace folder alone") {
  const ScratchFolder folder;
  const std::string earlier = folder.write("trace.jsonl", "earlier");
  const Outcome job = run_traced(mpirun("2"), {"on-rank", "-1"}, folder.path());
  INFO(job);
  CHECK((job.status == 0 && job.err.empty()));
  CHECK(read_file(earlier) == "earlier");
}

TEST_CASE("a child process may make an Audit, but not record into the trace") {
  const ScratchFolder folder;
  const Outcome job =
      run_traced(mpirun("1"), {"child", GENERATE("forked", "spawned")}, folder.path());
  INFO(job);
  CHECK((job.status == 0 && job.err.empty()));
  CHECK(occurrences(job.out, "Audit::record was called in a child process") == 2);
  CHECK(records_in(folder.path()) == 2);
  CHECK_FALSE(std::filesystem::exists(folder.path("trace.jsonl.1")));
}

TEST_CASE("without a trace, a child process may record") {
  const Outcome job = run(mpirun("1") + Words{test_program("audit_uses"), "child", "forked"});
  CHECK(occurrences(job.out, "the child recorded") == 2);
}

TEST_CASE("two jobs that run with one trace folder both keep their traces") {
  const ScratchFolder folder;
  const ScratchFolder signals;
  const auto wait_for = [&](const char* name) {
    return "timeout 100 sh -c 'until [ -e " + signals.path(name) + " ]; do sleep 0.05; done'";
  };
  auto first = std::async(std::launch::async, [&] {
    return run_traced(mpirun("1"),
                      {"pause", "touch " + signals.path("open") + "; " + wait_for("done")},
                      folder.path());
  });
  REQUIRE(run({"sh", "-c", wait_for("open")}).status == 0);
  CHECK(run_traced(mpirun("1"), {"on-rank", "0"}, folder.path()).status == 0);
  signals.write("done", "");

  CHECK_THAT(first.get().err, contains("was renamed to") && contains("trace.jsonl.1"));
  CHECK_THAT(read_file(folder.path("trace.jsonl.1")), contains("paused") && contains(R"("end")"));
  CHECK_THAT(read_file(folder.path("trace.jsonl")), contains("score") && !contains("paused"));
}

TEST_CASE("records that miss the trace are reported") {
  const ScratchFolder folder;
  const Words removing{"pause", "rm " + folder.path("trace.jsonl")};
  const Outcome removed = run_traced(mpirun("1"), removing, folder.path());
  CHECK(removed.status == 1);
  CHECK_THAT(removed.err, contains("was removed"));
  const Outcome late = run_traced(mpirun("1"), {"late"}, folder.path());
  INFO(late);
  CHECK(late.status == 0);
  CHECK(occurrences(late.err, "later records are not in the trace") == 1);
}

TEST_CASE("a trace that passes ulimit -f fails with that cause") {
  const ScratchFolder folder;
  const Outcome job = run(
      mpirun("1") + Words{"prlimit", "--fsize=20000", "--core=0", test_program("planted_fault")},
      {"DISTINIT_TRACE=" + folder.path()});
  INFO(job);
  CHECK(job.status == 1);
  CHECK_THAT(job.err, contains("File too large. Raise ulimit -f"));
}

TEST_CASE("a job whose trace cannot be written at its end does not exit with 0") {
  const ScratchFolder folder;
  std::filesystem::create_symlink("/dev/full", folder.path("trace.jsonl"));
  // The second program calls dist_finalize(), and the first one does not.
  const Words use = GENERATE(Words{"on-rank", "1"}, Words{"many", "10"});
  const Outcome job = run_traced(mpirun("2"), use, folder.path());
  INFO(job);
  CHECK(job.status == 1);
  CHECK(occurrences(job.err, "cannot write the trace") == 1);
}

TEST_CASE("a job in which one rank fails keeps the records of all ranks") {
  const ScratchFolder folder;
  REQUIRE(run_traced(mpirun("3"), {"fails", "none"}, folder.path("whole")).status == 0);
  for (const char* rank : {"0", "2"}) {
    const Outcome job = run_traced(mpirun("3"), {"fails", rank}, folder.path(rank));
    INFO(job);
    CHECK(job.status != 0);
    const auto report = report_in(run({product_program("distinit"), "diff", "--json",
                                       folder.path("whole"), folder.path(rank)}),
                                  1, "differs");
    CHECK(report["first_difference"].is_null());
    CHECK(report["runs"][1]["trace"]["records"] == 300);
    CHECK(report["runs"][1]["trace"]["finished"] == false);
  }
}

TEST_CASE("a job with a stuck rank keeps the records of the others", "[long]") {
  const ScratchFolder folder;
  const Outcome job = run(mpirun("3") + Words{test_program("audit_uses"), "fails", "stuck"},
                          {"DISTINIT_TRACE=" + folder.path(), "DISTINIT_COLLECTIVE_TIMEOUT=5"});
  INFO(job);
  CHECK(job.status != 0);
  CHECK_THAT(job.err, contains("may lack the last records of rank 1"));
  CHECK(occurrences(read_file(folder.path("trace.jsonl")), R"("name":"value")") == 200);
}

TEST_CASE("records that outgrow memory give the same trace on any number of ranks") {
  const ScratchFolder folder;
  for (const char* layout : {"1", "2"})
    REQUIRE(run_traced(mpirun(layout), {"many", "50000"}, folder.path(layout)).status == 0);
  CHECK(records_in_both(folder.path("1"), folder.path("2")) == 50'000);
}

TEST_CASE("a million records without a replicated call take bounded memory", "[long]") {
  const ScratchFolder folder;
  const auto peak_mib = [&](const char* records) {
    const Outcome job = run_traced(mpirun("2"), {"many", records}, folder.path(records));
    INFO(job);
    REQUIRE(job.status == 0);
    return std::stoi(job.out);
  };
  CHECK(peak_mib("1000000") - peak_mib("10") < 64);
  CHECK(records_in(folder.path("1000000")) == 1'000'000);
}

}  // namespace
}  // namespace distinit::test
