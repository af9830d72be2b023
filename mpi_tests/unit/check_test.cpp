#include <filesystem>

#include "cli/check/files.hpp"
#include "cli/check/launcher.hpp"
#include "cli/report/escape.hpp"
#include "support/checking.hpp"
#include "support/property.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

/// Checks a shell script that writes "$0", under a launcher that only sets RANKS.
Outcome check_script(const ScratchFolder& folder, const std::string& script,
                     const Words& flags = {}) {
  return run_check(Words{"--json", "--launcher", "env RANKS={ranks}", "--keep", folder.path("kept"),
                         "--output", folder.path("out")} +
                   flags + Words{"--", "sh", "-c", script, folder.path("out")});
}

Words launch_words(const cli::Launcher& launcher, const std::string& layout) {
  const Words words =
      launcher.command(cli::parse_layouts(layout)[0], {"x"}, {{"A", "b c"}}, {}).words;
  CHECK(words.back() == "export 'A=b c'; exec x");
  return {words.begin(), words.end() - 3};
}

TEST_CASE("layouts are ranks by host") {
  const auto layouts = cli::parse_layouts("1, 2 + 1,12");
  REQUIRE(layouts.size() == 3);
  CHECK(layouts[1].ranks_by_host == std::vector{2, 1});
  CHECK(layouts[1].text() == "2+1");
  CHECK(layouts[2].ranks() == 12);
  for (const char* bad :
       {"", "0", "-1", "1,,2", "2+", "2x2", "1.5", "99999999999", "600000+600000"}) {
    CHECK_THROWS_WITH(cli::parse_layouts(bad), contains("is no layout"));
  }
}

TEST_CASE("host files read alike, however they were saved") {
  for (const char* text : {"a\nb", "\uFEFFa slots=4\r\n\r\n# c\r\n b:2 # d\r\n", "a\na\nA\nb\n",
                           "a\rb\r", "a\tslots = 2 max_slots=4\nb:2:ifhn=x"}) {
    CHECK(cli::parse_hostfile(text, "f") == Words{"a", "b"});
  }
  CHECK_THROWS_WITH(cli::parse_hostfile("# none\n", "f"), contains("names no host"));
  for (const char* bad : {"a\n-x", "a\nb;c", "a\nb c", "a\nb,c", "a\nnode[1-2]", "a\nb:x"}) {
    CHECK_THROWS_WITH(cli::parse_hostfile(bad, "f"), contains("line 2"));
  }
}

TEST_CASE("quoted words come back as they were") {
  CHECK(cli::split_command(R"(srun  -n{ranks} "a b"'c'\ d '' "\"\x" $HOME)") ==
        Words{"srun", "-n{ranks}", "a bc d", "", R"("\x)", "$HOME"});
  CHECK_THROWS_WITH(cli::split_command("srun 'x"), contains("lacks a closing '"));
  check_property([](const Words& words) {
    RC_ASSERT(cli::split_command(cli::as_shell_words(words)) == words);
  });
}

TEST_CASE("each launcher is told of ranks and hosts in its own words") {
  CHECK(launch_words({.hosts = {"a", "b", "c"}, .mpirun = "m"}, "2+1") ==
        Words{"m", "-n", "3", "--host", "a:2,b:1", "--oversubscribe", "--bind-to", "none"});
  CHECK(launch_words({.hosts = {"a", "b"}, .mpirun = "m", .kind = cli::Mpirun::hydra}, "4") ==
        Words{"m", "-n", "4", "-hosts", "a:4"});
  CHECK(launch_words({.pattern = {"srun", "-N{nodes}", "-n", "{ranks}", "{slots}/{hosts}"},
                      .hosts = {"a", "b"}},
                     "2+1") == Words{"srun", "-N2", "-n", "3", "2,1/a:2,b:1"});
}

TEST_CASE("bad usage is refused before anything runs") {
  const ScratchFolder folder;
  const auto [flags, message] = GENERATE_REF(table<Words, std::string>({
      {{"--launcher", "srun"}, "where the number of ranks goes"},
      {{"--launcher", " "}, "is empty"},
      {{"--launcher", "env N={ranks}", "--layouts", "1+1"}, "no place for them"},
      {{"--launcher", "env H={hosts}"}, "both or neither"},
      {{"--hostfile", "/nonexistent"}, "No such file"},
      {{"--timeout", "-1"}, "--timeout cannot be '-1'"},
      {{"--timeout", "5min", "--seed", "abc"}, "seed cannot be 'abc'"},
      {{"--html", "/"}, "Is a directory"},
      {{"--output", "/dev/null"}, "no regular file"},
  }));
  const Outcome outcome = run_check(flags + Words{"--", "touch", folder.path("ran")});
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, contains(message));
  CHECK_FALSE(std::filesystem::exists(folder.path("ran")));
}

TEST_CASE("--output compares a file, and leaves it as it was found") {
  const ScratchFolder folder;
  folder.write("out", "mine");
  report_in(check_script(folder, R"(echo same >>"$0")"), 0, "identical");
  report_in(check_script(folder, R"(echo $$ >"$0")"), 1, "does_not_repeat");
  const auto report = report_in(check_script(folder, R"({ seq 20000; echo $RANKS; } >"$0")"), 1,
                                "depends_on_layout");
  CHECK_THAT(report["summary"].get<std::string>(), contains("at byte 108894 (line 20001)"));
  report_in(check_script(folder, R"(seq $RANKS >"$0")"), 1, "depends_on_layout");
  for (const char* script : {"true", R"(: >"$0")", R"([ $RANKS = 3 ] || echo same >"$0")"}) {
    CHECK_THAT(
        report_in(check_script(folder, script), 2, "failed_to_run")["summary"].get<std::string>(),
        contains("wrote nothing"));
  }
  CHECK(read_file(folder.path("out")) == "mine");
}

TEST_CASE("--output leaves a link as it was found, however the program saves") {
  const ScratchFolder folder;
  const bool has_target = GENERATE(false, true);
  if (has_target) folder.write("real", "mine");
  std::filesystem::create_symlink("real", folder.path("out"));
  report_in(check_script(folder, R"(echo same >"$0")"), 0, "identical");
  report_in(check_script(folder, R"(echo same >"$0.new"; mv "$0.new" "$0")"), 0, "identical");
  report_in(check_script(folder, R"(echo $$ >"$0.new"; mv "$0.new" "$0")"), 1, "does_not_repeat");
  CHECK(std::filesystem::read_symlink(folder.path("out")) == "real");
  CHECK(std::filesystem::exists(folder.path("real")) == has_target);
  if (has_target) CHECK(read_file(folder.path("real")) == "mine");
}

TEST_CASE("a program without its dashes is told of them") {
  CHECK_THAT(run_check({"python", "train.py"}).err, contains("end the command with: -- PROGRAM"));
}

TEST_CASE("a failed run shows its status and last output") {
  const ScratchFolder folder;
  const auto report = report_in(
      check_script(folder, R"(echo x >"$0"; echo out of memory >&2; exit 3)"), 2, "failed_to_run");
  CHECK(report["runs"][0]["failure"] == "it exited with status 3");
  CHECK(report["runs"][0]["log_tail"] == "out of memory");

  const std::string rule = std::string(74, '-') + "\n";
  CHECK(cli::telling_lines("oops\n" + rule + "Primary job  terminated normally, but\nmore\n" +
                           rule) == "oops");
}

TEST_CASE("at the time limit everything ends, even what has left the session") {
  const ScratchFolder folder;
  const auto report =
      report_in(check_script(folder, R"(exec 9>"$0.lock"; flock 9; setsid sleep 600 & sleep 600)",
                             {"--timeout", "1"}),
                2, "failed_to_run");
  CHECK_THAT(report["summary"].get<std::string>(), contains("time limit"));
  CHECK(run({"flock", "-n", folder.path("out.lock"), "true"}).status == 0);
}

}  // namespace
}  // namespace distinit::test
