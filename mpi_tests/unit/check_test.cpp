#include <filesystem>

#include "cli/check/files.hpp"
#include "cli/check/launcher.hpp"
#include "launch/program.hpp"
#include "launch/shell_words.hpp"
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

TEST_CASE("an emulator gets a script's interpreter, unless the first line needs env itself") {
  const ScratchFolder folder;
  const auto command_for = [&](const std::string& first_line) {
    const Words program{folder.write("train", first_line + "\n")};
    std::filesystem::permissions(program.front(), std::filesystem::perms::owner_all);
    return cli::in_emulator({"qemu"}, program, {{"PATH", "/bin"}});
  };
  for (const char* line : {"#!/bin/sh -e", "#!/usr/bin/env -Ssh -e", "#! /bin/env -S sh -e\r"})
    CHECK(command_for(line) == Words{"qemu", "/bin/sh", "-e", folder.path("train")});
  CHECK(command_for("#!/bin/sh  -e -u ") ==
        Words{"qemu", "/bin/sh", "-e -u", folder.path("train")});
  for (const char* rest : {"A=1 sh", "-u A sh", "sh '-e'", "sh ${FLAGS}", "sh # comment"}) {
    CHECK_THROWS_WITH(command_for(std::string("#!/usr/bin/env -S ") + rest),
                      contains(rest) && contains("name the interpreter"));
  }
}

TEST_CASE("layouts are ranks by host") {
  const auto layouts = cli::parse_layouts("1, 2 + 1,12");
  REQUIRE(layouts.size() == 3);
  CHECK(layouts[1].ranks_by_host == std::vector{2, 1});
  CHECK(layouts[1].text() == "2+1");
  CHECK(layouts[2].ranks() == 12);
  for (const char* bad :
       {"", "0", "-1", "1,,2", "2+", "2x2", "1.5", "99999999999", "600000+600000"}) {
    CHECK_THROWS_WITH(cli::parse_layouts(bad), contains("is not a valid layout"));
  }
}

TEST_CASE("host files read alike, however they were saved") {
  for (const char* text : {"a\nb", "\uFEFFa slots=4\r\n\r\n# c\r\n b:2 # d\r\n", "a\na\nA\nb\n",
                           "a\rb\r", "a:2:mlx5_0:1\nb", "a\tslots = 2 max_slots=4\nb:2:ifhn=x"}) {
    Words names;
    for (const cli::HostSlots& host : cli::parse_hostfile(text, "f")) names.push_back(host.name);
    CHECK(names == Words{"a", "b"});
  }
  CHECK_THROWS_WITH(cli::parse_hostfile("# none\n", "f"), contains("names no host"));
  for (const char* bad : {"a\n-x", "a\nb;c", "a\nb c", "a\nb,c", "a\nnode[1-2]", "a\nb:x"}) {
    CHECK_THROWS_WITH(cli::parse_hostfile(bad, "f"), contains("line 2"));
  }
}

TEST_CASE("host file settings that cannot reach the launcher are refused by name") {
  const auto [line, message] = GENERATE(table<std::string, std::string>({
      {"fe80::1", "IPv6 address 'fe80::1'"},
      {"fe80::1%eth0 slots=4", "IPv6 address"},
      {"2001:470:0:0:0:0:0:1", "IPv6 address"},
      {"me@[::1]:4", "IPv6 address"},
      {"b slots=4 port=2222", "sets 'port='"},
      {"b username = me", "sets 'username='"},
      {"b:2:user=me", "sets 'user='"},
      {"b c slots=4", "one host a line"},
  }));
  CHECK_THROWS_WITH(cli::parse_hostfile("a\n" + line, "f"),
                    contains("line 2") && contains(message));
}

TEST_CASE("a host's other settings are named as ignored, and its slots are not") {
  const ScratchFolder folder;
  const std::string hosts =
      folder.write("hosts", "a slots=2 max-slots=4\nb:2:ifhn=b-ib\nc slots=auto\nd slot=3\n");
  const Outcome outcome = run_check({"--hostfile", hosts, "--layouts", "1+1+1+1+1", "--", "true"});
  CHECK(occurrences(outcome.err, "warning") == 2);
  CHECK_THAT(outcome.err, contains("'slot=', which is ignored") && contains("host file names 4"));
  CHECK_THAT(outcome.err, contains("line 2") && contains("'ifhn=', which is ignored"));
}

TEST_CASE("quoted words come back as they were") {
  CHECK(cli::split_command(R"(srun  -n{ranks} "a b"'c'\ d '' "\"\x" $HOME)") ==
        Words{"srun", "-n{ranks}", "a bc d", "", R"("\x)", "$HOME"});
  CHECK_THROWS_WITH(cli::split_command("srun 'x"), contains("lacks a closing '"));
  check_property([](const Words& words) {
    RC_ASSERT(cli::split_command(cli::as_shell_words(words)) == words);
  });
}

TEST_CASE("each launcher gets ranks and hosts in its own syntax") {
  const auto hosts = cli::parse_host_list("a,b,c");
  CHECK(launch_words({.mpirun = "m"}, "3") ==
        Words{"m", "-n", "3", "--bind-to", "none", "--oversubscribe"});
  CHECK(launch_words({.hosts = hosts, .mpirun = "m"}, "2+1") ==
        Words{"m", "--host", "a:2,b:1", "-n", "3", "--bind-to", "none"});
  CHECK(launch_words({.hosts = hosts, .mpirun = "m", .kind = cli::Mpirun::hydra}, "4") ==
        Words{"m", "-hosts", "a:4", "-n", "4"});
  CHECK(launch_words(
            {.pattern = {"srun", "-N{nodes}", "-n", "{ranks}", "{slots}/{hosts}"}, .hosts = hosts},
            "2+1") == Words{"srun", "-N2", "-n", "3", "2,1/a:2,b:1"});
}

TEST_CASE("a layout may exceed a host's slots, but not its max_slots") {
  const cli::Launcher launcher{.hosts = cli::parse_hostfile("a\nb slots=1 max_slots=2", "f")};
  CHECK_NOTHROW(launcher.check(cli::parse_layouts("3+2")[0]));
  CHECK_THROWS_WITH(launcher.check(cli::parse_layouts("2+3")[0]),
                    contains("b would get 3") && contains("max_slots=2"));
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
      {{"--output", "/dev/null"}, "not a regular file"},
      {{"--output", folder.path(), "--keep", folder.path("kept")}, "the check needs"},
      {{"--output", folder.path("a/b"), "--output", folder.path("a")}, "lies within"},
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

TEST_CASE("--output restores a file or a link whatever the program does to its folder") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const std::string script =
      GENERATE("rm -f out/*", "rm -rf out; mkdir out", "for f in out/*; do : >$f; done",
               "rm -rf out; exit", "rm -rf out/* tmp/*", "for f in tmp/*/*; do : >$f; done");
  const bool is_link = GENERATE(false, true);
  const std::string file = folder.write(is_link ? "out/real" : "out/m", "mine");
  if (is_link) fs::create_symlink("real", folder.path("out/m"));
  fs::permissions(file, fs::perms::owner_all);
  const auto time = fs::last_write_time(file);
  fs::create_directory(folder.path("tmp"));

  const Outcome outcome =
      run_check({"--launcher", "env RANKS={ranks}", "--keep", folder.path("kept"), "--output",
                 folder.path("out/m"), "--html", folder.path("out/report"), "--", "sh", "-c",
                 "cd \"$0\" || exit; " + script + "; echo same >out/m", folder.path()},
                {"TMPDIR=" + folder.path("tmp")});
  INFO(script << '\n' << outcome);
  CHECK(outcome.status == (script.ends_with("exit") ? 2 : 0));
  REQUIRE(read_file(folder.path("out/m")) == "mine");
  CHECK(fs::is_symlink(folder.path("out/m")) == is_link);
  CHECK(fs::status(file).permissions() == fs::perms::owner_all);
  CHECK(fs::last_write_time(file) == time);
  CHECK(fs::exists(folder.path("out/report")));
  CHECK(fs::is_empty(folder.path("tmp")));
}

TEST_CASE("--output compares the file behind a link that the program makes") {
  const ScratchFolder folder;
  const std::string link = GENERATE("ln -sf \"$0.bin\"", "ln -sf out.bin", "ln -f \"$0.bin\"");
  report_in(check_script(folder, R"(echo $$ >"$0.bin"; )" + link + R"( "$0")"), 1,
            "does_not_repeat");
}

TEST_CASE("an output file that cannot be put back is an error") {
  const ScratchFolder folder;
  folder.write("in/out", "mine");
  const Outcome outcome = run_check(
      {"--launcher", "env RANKS={ranks}", "--keep", folder.path("kept"), "--output",
       folder.path("in/out"), "--", "sh", "-c", R"(rm -r "$0"; touch "$0")", folder.path("in")},
      {"TMPDIR=" + folder.path()});
  INFO(outcome);
  CHECK(outcome.status == 2);
  REQUIRE_THAT(outcome.err, contains("The earlier file is at "));
  const std::string copy = outcome.err.substr(outcome.err.find("The earlier file is at ") + 23);
  CHECK(read_file(copy.substr(0, copy.find('\n'))) == "mine");
}

TEST_CASE("--output compares everything in a folder, and leaves it as it was found") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const bool exists_before = GENERATE(false, true);
  if (exists_before) folder.write("out/old/model", "mine");
  const auto summary = [&](const std::string& script, int status, const char* verdict) {
    const std::string start = R"(mkdir -p "$0/a"; cd "$0"; echo same >>a/same; ln -s a last; )";
    return report_in(check_script(folder, start + script), status, verdict)["summary"]
        .get<std::string>();
  };
  summary("! test -e old/model", 0, "identical");
  summary("rm -rf ../out.before-check/old", 0, "identical");
  CHECK_THAT(summary("echo $$ >a/.pid", 1, "does_not_repeat"),
             contains("out/a/.pid' first differs"));
  CHECK_THAT(summary("touch a/rank$RANKS", 1, "depends_on_layout"), contains("rank1' is missing"));
  CHECK_THAT(summary("ln -s $RANKS best", 1, "depends_on_layout"), contains("is a link to '2'"));
  summary("echo $$ >../outside; ln -s ../outside link", 1, "does_not_repeat");
  summary("echo $$ >../outside; ln ../outside link", 1, "does_not_repeat");
  CHECK_THAT(summary("rm a/same", 2, "failed_to_run"), contains("wrote nothing"));
  CHECK(fs::exists(folder.path("out")) == exists_before);
  CHECK_FALSE(fs::exists(folder.path("out/a")));
  if (exists_before) CHECK(read_file(folder.path("out/old/model")) == "mine");
}

TEST_CASE("--output removes nothing behind a link in another output") {
  const ScratchFolder folder;
  folder.write("out/log", "mine");
  folder.write("scratch/model", "precious");
  std::filesystem::create_symlink("../scratch", folder.path("out/link"));
  std::filesystem::create_symlink("out/link", folder.path("indirect"));
  const std::string path = GENERATE("out/link/model", "out/link", "indirect/model");
  const Outcome outcome = check_script(folder, "false", {"--output", folder.path(path)});
  CHECK(outcome.status == 2);
  if (path.starts_with("out")) CHECK_THAT(outcome.err, contains("lies within"));
  CHECK(read_file(folder.path("out/link/model")) == "precious");
}

TEST_CASE("--output removes nothing behind a link that the program puts in its path") {
  const ScratchFolder folder;
  folder.write("best/model", "precious");
  if (GENERATE(false, true)) folder.write("latest/model", "mine");
  const Outcome outcome =
      run_check({"--launcher", "env RANKS={ranks}", "--keep", folder.path("kept"), "--output",
                 folder.path("latest/model"), "--", "sh", "-c", R"(rm -rf "$0"; ln -s best "$0")",
                 folder.path("latest")},
                {"TMPDIR=" + folder.path()});
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, contains("now leads to"));
  CHECK(read_file(folder.path("best/model")) == "precious");
}

TEST_CASE("--output keeps what is added to the user's folder, and repairs what is taken from it") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  for (const std::string name : {"grown", "cut", "rewritten", "untouched", "gone/file"})
    folder.write("out/" + name, "mine");
  fs::create_symlink("untouched", folder.path("out/link"));
  fs::create_hard_link(folder.path("out/untouched"), folder.path("hard"));
  const Outcome outcome = check_script(folder,
                                       R"(echo same >"$0/model"; cd "$0.before-check"
      printf + >>grown; printf mi >cut; printf other >rewritten; printf new >new; rm -rf gone link)",
                                       {"--layouts", "1"});
  report_in(outcome, 0, "identical");
  CHECK(read_file(folder.path("out/grown")) == "mine++");
  CHECK(read_file(folder.path("out/new")) == "new");
  CHECK(read_file(folder.path("out/rewritten")) == "other");
  for (const std::string name : {"cut", "gone/file", "link", "rewritten.1"})
    CHECK(read_file(folder.path("out/" + name)) == "mine");
  CHECK_THAT(outcome.err, contains("rewritten.1"));
  CHECK(occurrences(outcome.err, "earlier version") == 1);
  CHECK(fs::equivalent(folder.path("out/untouched"), folder.path("hard")));
}

TEST_CASE("every run finds the subfolders of an output folder, without their files") {
  const ScratchFolder folder;
  std::filesystem::create_directories(folder.path("out/a/b2"));
  folder.write("out/logs/old", "mine");
  const std::string script =
      R"(set -e; cd "$0"; echo same >a/b2/model; : >logs/new; test ! -e logs/old)";
  report_in(check_script(folder, script), 0, "identical");
  CHECK(std::filesystem::is_empty(folder.path("out/a/b2")));
  CHECK(read_file(folder.path("out/logs/old")) == "mine");
}

TEST_CASE("--output may be given several times") {
  const ScratchFolder folder;
  folder.write("out2", "mine");
  const Words more{"--output", folder.path("out2"), "--output", folder.path("./out/")};
  const auto check = [&](const std::string& first, const std::string& second) {
    return check_script(folder, first + R"( >"$0"; )" + second + R"( >"$0"2)", more);
  };
  CHECK(report_in(check("echo a", "echo b"), 0, "identical")["runs"][1]["outputs"].size() == 2);
  report_in(check("echo $$", "echo b"), 1, "does_not_repeat");
  CHECK(report_in(check("echo a", "echo $$"), 1, "does_not_repeat")["runs"][1]["output"]["path"] ==
        folder.path("out2"));
  report_in(check("echo a", "true"), 2, "failed_to_run");
  CHECK(read_file(folder.path("out2")) == "mine");
}

TEST_CASE("a killed check has said where the output file is, and that copy survives") {
  const ScratchFolder folder;
  folder.write("out", "mine");
  const Outcome outcome = check_script(folder, R"(rm "$0"*; kill -KILL $PPID)");
  INFO(outcome);
  REQUIRE_THAT(outcome.err, contains("with a copy at "));
  std::string copy = outcome.err.substr(outcome.err.find("with a copy at ") + 15);
  copy.resize(copy.find('\n'));
  CHECK(read_file(copy) == "mine");
  std::filesystem::remove(copy);
  std::filesystem::remove(std::filesystem::path(copy).parent_path());
}

TEST_CASE("past ulimit -f, check names that cause and leaves the output file") {
  const ScratchFolder folder;
  const std::string mine(3000, 'x');
  const std::string flag = GENERATE("--output", "--html");
  const std::string output = folder.write("out", flag == "--output" ? mine : "");
  const Outcome outcome = run({"prlimit", "--fsize=2000", "--core=0", product_program("distinit"),
                               "check", "--launcher", "env RANKS={ranks}", "--keep",
                               folder.path("kept"), flag, output, "--", "true"});
  INFO(outcome);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, contains("File too large"));
  if (flag == "--output") CHECK(read_file(output) == mine);
}

TEST_CASE("--keep overwrites nothing that is in its folder") {
  const ScratchFolder folder;
  const std::string own = folder.write("kept/launcher.txt", "mine");
  report_in(check_script(folder, R"(echo first >"$0")"), 0, "identical");
  run_check({"--layouts", "1", "--keep", folder.path("kept"), "--", "true"}, {"MPIRUN=true"});
  CHECK(read_file(own) == "mine");
  CHECK(read_file(folder.path("kept/1-layout-1/output.1")) == "first\n");
}

TEST_CASE("a second check is refused the folder that one is using") {
  const ScratchFolder folder;
  const std::string inner =
      cli::as_shell_words(Words{product_program("distinit"), "check", "--launcher",
                                "env RANKS={ranks}", "--keep", folder.path("kept"), "--", "true"});
  check_script(folder, inner + R"( 2>"$0.inner")");
  CHECK_THAT(read_file(folder.path("out.inner")), contains("another check is using it"));
}

TEST_CASE("the report says that exec has pinned Python's hash seed") {
  const ScratchFolder folder;
  const auto check = [&](const Words& program, const Words& flags = {"--json"}) {
    return run_check(Words{"--layouts", "1", "--output", folder.path("out")} + flags + Words{"--"} +
                         program + Words{folder.path("out")},
                     {"PYTHONHASHSEED="});
  };
  const Words exec{product_program("distinit"), "exec", "--gpus", "none", "--"};
  const Words labels{"python3", "-c",
                     "import sys; open(sys.argv[1], 'w').write(str(set(map(str, range(50)))))"};
  CHECK(report_in(check(labels), 1, "does_not_repeat")["notes"].empty());
  CHECK_THAT(check(exec + labels, {}).out,
             contains("hash seed pinned (PYTHONHASHSEED=0). That hides"));
  const Words writes{"python3", "-c", "import sys; open(sys.argv[1], 'w').write('same')"};
  CHECK_THAT(check(writes, {"--deterministic"}).out, contains("hash seed pinned"));
  CHECK(report_in(check(exec + Words{"sh", "-c", R"(echo same >"$0")"}), 0, "identical")["notes"]
            .empty());
}

TEST_CASE("a program that is given without -- gets a hint to add it") {
  for (const Words& arguments : {Words{}, Words{"python", "train.py", "--epochs", "3"}})
    CHECK_THAT(run_check(arguments).err, contains("end the command with: -- PROGRAM"));
}

TEST_CASE("an unknown flag is named, with or without a program") {
  for (const Words& rest : {Words{}, Words{"1,2"}, Words{"--"}, Words{"--", "true"}}) {
    const Outcome outcome = run_check(Words{"--layuots"} + rest);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, contains("--layuots"));
  }
}

TEST_CASE("check warns of a misspelt variable, since the ranks' own warnings go to their logs") {
  CHECK_THAT(run_check({"--launcher", "env RANKS={ranks}", "--", "true"}, {"DISTINIT_SEDE=1"}).err,
             contains("'DISTINIT_SEDE' is unknown and ignored; did you mean DISTINIT_SEED?"));
}

TEST_CASE("a failed run shows its status and last output") {
  const ScratchFolder folder;
  const auto report = report_in(
      check_script(folder, R"(echo x >"$0"; echo out of memory >&2; exit 3)"), 2, "failed_to_run");
  CHECK(report["runs"][0]["failure"] == "it exited with status 3");
  CHECK(report["runs"][0]["log_tail"] == "out of memory");

  const std::string rule = std::string(74, '-') + "\n";
  CHECK(cli::log_tail_of("oops\n" + rule + "Primary job  terminated normally, but\nmore\n" +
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
