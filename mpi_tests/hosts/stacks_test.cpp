// What a job says of a rank that holds it up, and how it stops at a signal. The jobs mostly sleep,
// so a case runs its own side by side.

#include <future>

#include "support/catch.hpp"
#include "support/launch.hpp"

namespace distinit::test {
namespace {

/// With a timeout of 8 s, the warning comes after 4, and the job outlives a delay of 7.
std::future<Outcome> start_stuck(std::string_view layout, const Words& arguments,
                                 const Words& flags = {"--collective-timeout", "8"}) {
  const Words command = mpirun(layout) + Words{test_program("stuck")} + arguments + flags;
  return std::async(std::launch::async, [command] { return run(command); });
}

/// From `first` to the next line that is indented no further, or to the end.
std::string part_of(const Outcome& job, const std::string& first) {
  const std::size_t start = job.err.find("\n  " + first);
  if (start == std::string::npos) return "";
  return job.err.substr(start, job.err.find("\n  r", start + 1) - start);
}

void check_one_warning(const Outcome& job) {
  CHECK(job.status == 0);
  CHECK(occurrences(job.err, "distinit: ") == 1);
  CHECK(occurrences(job.out, "woken early") == 0);
}

TEST_CASE("a late rank is shown with its function, and the waiting ones together after it") {
  std::array jobs{start_stuck("3", {"sleeping", "1"}), start_stuck("2+1", {"spinning", "2"})};
  const std::array<Words, 2> expected{
      {{"rank 1 (", "wait_for_disk()", "ranks 0,2 ("},
       {"rank 2 (node1)", "search_in_vain()", "ranks 0-1 (node0)"}}};
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Outcome job = jobs.at(i).get();
    INFO(job);
    check_one_warning(job);
    const std::string late = part_of(job, expected.at(i)[0]);
    const std::string waiting = part_of(job, expected.at(i)[2]);
    CHECK_THAT(late, contains("    main (") && contains(expected.at(i)[1]));
    CHECK_THAT(late, contains("barrier 'second'") && !contains("barrier 'third'"));
    CHECK_THAT(waiting, contains("::run(") && contains("'third'") && !contains("Progress"));
    CHECK(job.err.find(late) < job.err.find(waiting));
  }
}

TEST_CASE("a job in which nobody waits is shown once, and goes on") {
  const Words soon{"--collective-timeout", "2"};
  std::array jobs{start_stuck("2", {"sleeping", "all"}, soon),
                  start_stuck("1+1", {"sleeping", "all"}, soon)};
  for (std::future<Outcome>& running : jobs) {
    const Outcome job = running.get();
    INFO(job);
    check_one_warning(job);
    CHECK_THAT(job.err, contains("warning: no rank has entered a collective for "));
    CHECK_THAT(part_of(job, "ranks 0-1 ("), contains("wait_for_disk()"));
  }
}

TEST_CASE("ranks that have finished, and those that cannot be seen, are named so") {
  std::future last = start_stuck("2", {"last", "0"}, {"--collective-timeout", "4"});
  std::future blocking = start_stuck("2", {"blocking", "1"});
  std::future threaded = start_stuck("2", {"on-a-thread", "1"});
  const Outcome stopped = start_stuck("2", {"stopped", "1"}).get();
  INFO(stopped);
  CHECK_THAT(part_of(stopped, "rank 1 ("), contains("no answer"));

  for (const auto& [job, words] : std::vector<std::pair<Outcome, Words>>{
           {last.get(), {"exited with status 0, and has waited 2 s for rank 0", "wait_for_disk()"}},
           {blocking.get(), {"handles or blocks SIGURG"}},
           {threaded.get(), {"thread::join()", "made its last call", "wait_for_disk()"}}}) {
    INFO(job);
    check_one_warning(job);
    for (const std::string& text : words) CHECK_THAT(job.err, contains(text));
  }
}

TEST_CASE("a straggler is named, and a rank with more work or a few long pauses is not", "[long]") {
  std::array healthy{start_stuck("3", {"uneven", "0"}, {}), start_stuck("3", {"saving", "0"}, {})};
  const Outcome job = start_stuck("2+1", {"straggling", "2"}, {}).get();
  INFO(job);
  check_one_warning(job);
  CHECK_THAT(job.err, contains("rank 2 (node1) keeps the others waiting") && contains("last 20 s"));
  for (std::future<Outcome>& running : healthy) {
    const Outcome control = running.get();
    INFO(control);
    CHECK(control.status == 0);
    CHECK(occurrences(control.err, "distinit") == 0);
  }
}

TEST_CASE("a signal to one rank stops all at the same step") {
  const Words listed{"--stop-signals", "sigusr1, TERM"};
  const Outcome job = start_stuck("2+1", {"signalled", "2"}, listed).get();
  INFO(job);
  check_one_warning(job);
  CHECK(occurrences(job.out, "3 steps, true\n") == 3);
  CHECK_THAT(job.err, contains("rank 2 (node1) got SIGUSR1"));

  const Outcome undisturbed = start_stuck("2", {"signalled", "none"}, listed).get();
  CHECK(occurrences(undisturbed.out, "5 steps, false\n") == 2);
  CHECK(occurrences(undisturbed.err, "distinit") == 0);
  const Outcome unset = start_stuck("2", {"signalled", "none"}, {}).get();
  CHECK(occurrences(unset.err, "the option stop_signals is unset") == 1);
}

}  // namespace
}  // namespace distinit::test
