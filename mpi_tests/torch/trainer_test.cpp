// distinit-train as a user runs it.

#include <cmath>
#include <filesystem>
#include <set>
#include <sstream>

#include "licenses.hpp"
#include "support/catch.hpp"
#include "support/launch.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

Words trainer_on(const std::string& data) {
  return {product_program("distinit-train"), "--gpus", "none", "--data", data};
}

Words trainer_on_gpl() { return trainer_on(license("GPL-3")); }

Outcome finished(const Words& command, const Words& variables = {}) {
  Outcome outcome = run(command, variables, std::chrono::minutes(15));
  INFO(outcome);
  REQUIRE(outcome.status == 0);
  return outcome;
}

Outcome train_on(std::string_view layout, const Words& flags) {
  return finished(mpirun(layout) + trainer_on_gpl() + flags);
}

/// The last line of stdout.
std::string weights_of(const Outcome& outcome) {
  const std::size_t start = outcome.out.rfind("weights ");
  REQUIRE(start + std::string_view("weights \n").size() + 32 == outcome.out.size());
  return outcome.out.substr(start);
}

double number_after(const std::string& text, const std::string& label) {
  REQUIRE_THAT(text, contains(label));
  return std::stod(text.substr(text.find(label) + label.size()));
}

/// How many different checkpoints, with their stdout, the layouts give.
std::size_t distinct_results(const Words& layouts, const Words& flags) {
  const ScratchFolder folder;
  std::set<std::string> results;
  for (const std::string& layout : layouts) {
    const std::string path = folder.path("model.safetensors");
    const Outcome outcome = train_on(layout, flags + Words{"--seed", "42", "--checkpoint", path});
    results.insert(outcome.out + read_file(path));
    REQUIRE(std::filesystem::remove(path));
  }
  return results.size();
}

/// The job ends with this status and says why once.
void check_failure(const Words& command, int status, const std::string& reason) {
  const Outcome outcome = run(command);
  INFO(outcome);
  CHECK(outcome.status == status);
  CHECK(occurrences(outcome.err, reason) == 1);
  CHECK(occurrences(outcome.out, "weights") == 0);
}

TEST_CASE("a run repeats its fingerprint, and another seed changes it", "[long]") {
  const Words flags{"--steps", "3", "--seed"};
  const std::string weights = weights_of(train_on("2", flags + Words{"0"}));
  CHECK(weights_of(train_on("2", flags + Words{"0", "--no-audit"})) == weights);
  CHECK(weights_of(train_on("2", flags + Words{"1"})) != weights);
}

TEST_CASE("the tree gives one checkpoint on any number of ranks, and the plain sum does not") {
  // Step 3 ends the epoch of 463 with fewer samples than leaves.
  const Words flags{"--steps", "3", "--batch", "230"};
  CHECK(distinct_results({"1", "3"}, flags) == 1);
  CHECK(distinct_results({"1", "3"}, {"--steps", "2", "--sum", "plain"}) == 2);
}

TEST_CASE("the plain sum trains the same model but for rounding", "[long]") {
  const Words flags{"--steps", "10", "--seed", "42", "--leaves", "4"};
  const Outcome tree = train_on("1", flags);
  const Outcome plain = train_on("2", flags + Words{"--sum", "plain"});
  for (const char* label : {"training loss ", "validation loss "}) {
    CHECK(std::abs(number_after(tree.out, label) - number_after(plain.out, label)) < 1e-4);
  }
}

TEST_CASE("--no-audit leaves an earlier trace alone") {
  const ScratchFolder folder;
  folder.write("trace.jsonl", "earlier");
  train_on("1", {"--steps", "1", "--no-audit", "--trace", folder.path()});
  CHECK(read_file(folder.path("trace.jsonl")) == "earlier");
}

TEST_CASE("--audit-every records those steps, the start and the last", "[long]") {
  const ScratchFolder folder;
  train_on("1", {"--steps", "5", "--audit-every", "2", "--trace", folder.path()});
  std::istringstream trace(read_file(folder.path("trace.jsonl")));
  std::set<int> audited;
  for (std::string line; std::getline(trace, line);) {
    if (line.find("weight\"") != std::string::npos)
      audited.insert(static_cast<int>(number_after(line, "\"step\":")));
  }
  CHECK(audited == std::set{0, 2, 4, 5});
}

TEST_CASE("--resume auto starts afresh or goes on, and diff compares the checkpoints") {
  const ScratchFolder folder;
  const auto train_to = [&](const std::string& name, const std::string& steps) {
    return train_on("1", {"--seed", "42", "--steps", steps, "--resume", "auto", "--checkpoint",
                          folder.path(name)});
  };
  const Words diff{product_program("distinit"), "diff", folder.path("unbroken"),
                   folder.path("resumed")};
  train_to("unbroken", "2");
  train_to("resumed", "1");
  CHECK(run(diff).status == 1);
  CHECK_THAT(train_to("resumed", "2").err, contains("resum"));
  finished(diff);
}

TEST_CASE("a signal to one rank saves the step, and the resumed run has an unbroken one's bits",
          "[long]") {
  const ScratchFolder folder;
  const Words flags{"--seed", "9", "--steps", "100", "--report-every", "1"};
  // Rank 1 becomes the trainer, and a child of it watches rank 0's output.
  const Words signalling{"sh", "-c", R"(
    if [ "${OMPI_COMM_WORLD_RANK-$PMI_RANK}" = 0 ]; then exec "$@" >"$0" 2>&1; fi
    (until grep -qs ^step "$0"; do sleep 0.1; done; kill -TERM $$) &
    exec "$@")",
                         folder.path("out")};
  const Outcome stopped = run(mpirun("2") + signalling + trainer_on_gpl() + flags +
                              Words{"--checkpoint", folder.path("saved")});
  CHECK(stopped.status == 75);
  const std::string output = read_file(folder.path("out"));
  CHECK_THAT(output, contains("rank 1 (") && contains("got SIGTERM"));
  CHECK_THAT(output, contains("stopped after step") && !contains("\nweights"));
  CHECK(weights_of(train_on("3", flags + Words{"--resume", folder.path("saved")})) ==
        weights_of(train_on("1", flags)));
}

TEST_CASE("stop at step 5 on 4 ranks, resume on 3, and the bits are an unbroken run's") {
  const ScratchFolder folder;
  const std::string whole = folder.path("whole");
  const std::string broken = folder.path("broken");
  const Outcome unbroken = train_on("1", {"--seed", "9", "--steps", "8", "--checkpoint", whole});
  train_on("4", {"--seed", "9", "--steps", "5", "--checkpoint", broken});
  CHECK((read_file(broken) != read_file(whole)));

  // Only rank 0 finds the file, and it alone knows the seed.
  const Words resume = trainer_on_gpl() + Words{"--steps", "8", "--resume"};
  const Outcome resumed =
      finished(mpirun("1") + resume + Words{broken, "--checkpoint", broken, ":", "-n", "2"} +
               resume + Words{folder.path("absent"), "--checkpoint", folder.path("no/folder")});
  CHECK_THAT(resumed.err, contains("resuming after step 5"));
  CHECK(resumed.out == unbroken.out);
  CHECK((read_file(broken) == read_file(whole)));
}

TEST_CASE("a checkpoint serves only the run that it fits") {
  const ScratchFolder folder;
  const std::string path = folder.path("model");
  const Outcome saved = train_on("1", {"--seed", "9", "--steps", "2", "--checkpoint", path});
  const Words on_one = mpirun("1") + trainer_on_gpl();

  check_failure(mpirun("2") + trainer_on(license("GPL-2")) + Words{"--resume", path, "--seed", "8"},
                2, "--seed 9 (not 8)");
  check_failure(on_one + Words{license("BSD"), "--resume", path}, 2, "has other --data");
  check_failure(on_one + Words{"--resume", path, "--intra-op-threads", "2"}, 2,
                "intra_op_threads was '1' and is now '2'");
  check_failure(on_one + Words{"--resume", path, "--steps", "1"}, 2, "at step 2, past --steps 1");
  check_failure(on_one + Words{"--resume", folder.write("cut", read_file(path).substr(0, 99'999))},
                2, "is truncated");

  const Outcome started = finished(mpirun("2") + trainer_on(license("GPL-2")) +
                                   Words{"--seed", "8", "--steps", "0", "--init-from", path});
  CHECK(weights_of(started) == weights_of(saved));
  CHECK_THAT(started.err, contains("loaded 38 of the model's 38 tensors"));
  CHECK_THAT(started.err, contains("another vocabulary"));
}

TEST_CASE("bad input on one rank ends every rank with one message") {
  const ScratchFolder folder;
  const auto beside = [](const Words& second) {
    return mpirun("1") + trainer_on_gpl() + Words{":", "-n", "1"} + second;
  };
  check_failure(beside(trainer_on(folder.path("absent"))), 2, "cannot read");
  check_failure(beside(trainer_on(license("GPL-2"))), 2, "rank 0 has other --data");
  check_failure(beside(trainer_on_gpl() + Words{"--batch", "0"}), 2, "--batch is '0'");
  check_failure(mpirun("2") + trainer_on(product_program("distinit-train")), 2, "is binary");
}

TEST_CASE("a save that passes ulimit -f leaves the old checkpoint whole", "[long]") {
  const ScratchFolder folder;
  const std::string path = folder.write("model", "the old checkpoint");
  const Words saving = trainer_on_gpl() + Words{"--steps", "1", "--checkpoint", path};

  check_failure(mpirun("1") + Words{"prlimit", "--fsize=500000"} + saving, 1, "Raise ulimit -f");
  CHECK(read_file(path) == "the old checkpoint");

  finished(mpirun("1") + saving);
  CHECK(std::filesystem::file_size(path) > 500'000);
  CHECK_FALSE(std::filesystem::exists(path + ".partial"));
}

TEST_CASE("a LibTorch without CUDA says so once") {
  const Outcome outcome =
      finished(mpirun("2") + Words{product_program("distinit-train"), "--data", license("GPL-3"),
                                   "--steps", "1", "--gpu-memory-limit", "50%"},
               {"LD_LIBRARY_PATH=" + mock_folder("nvml")});
  CHECK(occurrences(outcome.err, "the CPU is used on 2 ranks that have a GPU") == 1);
  CHECK_THAT(outcome.err, contains("rank 0 on cpu"));
}

// From here on, a machine that allows no namespaces skips the rest.

TEST_CASE("hosts change nothing", "[long]") {
  CHECK(distinct_results({"2", "2+1", "2+1"}, {"--steps", "3"}) == 1);
}

TEST_CASE("a full disk under the checkpoint fails every rank and keeps the old file", "[long]") {
  skip_without_hosts();
  const ScratchFolder folder;
  const std::string script = R"(mount -t tmpfs -o size=256k small "$0" && echo old >"$0/model" &&
                                "$@"; status=$?; ls "$0"; cat "$0/model"; exit $status)";
  const Outcome outcome =
      run(Words{"unshare", "--map-root-user", "--mount", "sh", "-c", script, folder.path()} +
          mpirun("2") + trainer_on_gpl() +
          Words{"--checkpoint", folder.path("model"), "--checkpoint-every", "2"});
  INFO(outcome);
  CHECK(outcome.status == 1);
  CHECK(occurrences(outcome.err, "No space left on device") == 1);
  CHECK_THAT(outcome.err, contains("rank 0"));
  CHECK_THAT(outcome.out, contains("model\nold\n") && !contains("partial"));
}

TEST_CASE("the loss clearly falls over 200 steps", "[long]") {
  const Outcome outcome = train_on("2", {"--seed", "42", "--steps", "200"});
  const double first = number_after(outcome.err, "step 10/200  loss ");
  CHECK(number_after(outcome.err, "step 200/200  loss ") < first - 1.5);
  CHECK(number_after(outcome.out, "validation loss ") < first - 1);
}

TEST_CASE("bert-1 agrees on 1, 2 and 3 ranks", "[long]") {
  CHECK(distinct_results({"1", "2", "3"}, {"--model", "bert-1", "--steps", "3"}) == 1);
}

TEST_CASE("100 steps give one checkpoint on every layout, but not with the plain sum", "[long]") {
  CHECK(distinct_results({"1", "2", "3", "4"}, {"--steps", "100", "--sum", "plain"}) == 4);
  CHECK(distinct_results(
            {"1", "2", "3", "4", "7", "11", "2+1", "3+1+2", "2+1:round-robin", "3+1+2:round-robin"},
            {"--steps", "100"}) == 1);
}

}  // namespace
}  // namespace distinit::test
