#include <filesystem>

#include "support/commands.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

/// Runs `setup` on each rank's host before the rest of the command.
Words after_setup(const std::string& setup) { return {"sh", "-ec", setup + "; exec \"$@\"", "sh"}; }

/// As on Debian, where a host's own name stands for 127.0.1.1. Only the rank sees the change.
const Words with_loopback_name =
    Words{"unshare", "--mount"} +
    after_setup(R"(file=$TMPDIR/hosts.$$; name=$(hostname); )"
                R"({ echo "127.0.1.1 $name"; grep -vw "$name" /etc/hosts; } >"$file"; )"
                R"(mount -n --bind "$file" /etc/hosts)");

TEST_CASE("where MPI sees two hosts in one machine, no GPU is given out twice") {
  CHECK(column(run_startup(mpirun("2+2"), {}, {"MOCK_MACHINE=7"}), "visible") == "#0 #1 #2 #3");
  CHECK(column(run_startup(mpirun("2+2"), {}), "visible") == "#0 #1 #0 #1");

  const Outcome job = run_distinit(mpirun("2+2"), {"info", "--json"}, {"MOCK_MACHINE=7"});
  const ScratchFolder folder;
  CHECK(run_distinit({}, {"plan", "--json", "--facts", folder.write("job.json", job.out)}).out ==
        job.out);
}

TEST_CASE("exec --torch tells every host where rank 0 is") {
  const Outcome job = run_distinit(
      mpirun("2+1"),
      Words{"exec", "--torch"} + showing({"MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK",
                                          "LOCAL_WORLD_SIZE", "GROUP_RANK", "GLOO_SOCKET_IFNAME"}));
  CHECK(column(job, "MASTER_ADDR") == "10.77.0.1 10.77.0.1 10.77.0.1");
  const int port = std::stoi(column(job, "MASTER_PORT"));
  CHECK(port > 1024);
  CHECK(occurrences(job.out, "MASTER_PORT=" + std::to_string(port)) == 3);
  CHECK(column(job, "LOCAL_RANK") == "0 1 0");
  CHECK(column(job, "LOCAL_WORLD_SIZE") == "2 2 1");
  CHECK(column(job, "GROUP_RANK") == "0 0 1");
  CHECK(column(job, "GLOO_SOCKET_IFNAME") == "unset unset unset");
}

TEST_CASE("exec --torch names Gloo's interface where a host's name resolves to loopback") {
  const Words own_choice = after_setup("[ $(hostname) = node0 ] || export GLOO_SOCKET_IFNAME=mine");
  const Outcome job =
      run_distinit(mpirun("2+1") + with_loopback_name + own_choice,
                   Words{"exec", "--torch"} + showing({"MASTER_ADDR", "GLOO_SOCKET_IFNAME"}));
  CHECK(column(job, "MASTER_ADDR") == "10.77.0.1 10.77.0.1 10.77.0.1");
  CHECK(column(job, "GLOO_SOCKET_IFNAME") == "eth0 eth0 mine");
}

TEST_CASE("doctor notes host names on loopback, and hosts that take the same cores") {
  CHECK_THAT(run_distinit(mpirun("1+1") + with_loopback_name, {"doctor", "--gpus=none"}).out,
             contains("resolves to 127.0.1.1") && contains("these hosts are one machine"));
}

TEST_CASE("an unchanged MPI program runs under exec --mpi-program on hosts of 2+1") {
  const Outcome job = run_distinit(
      mpirun("2+1"),
      {"exec", "--mpi-program", "--", test_program("plain_mpi"), "CUDA_VISIBLE_DEVICES"});
  CHECK(column(job, "sum") == "3 3 3");
  CHECK(column(job, "CUDA_VISIBLE_DEVICES") == "#0 #1 #0");
}

TEST_CASE("doctor passes healthy hosts, and names those that are not") {
  CHECK_THAT(
      run_distinit(mpirun("1+1"), {"doctor", "--gpus=none"}).out,
      contains("2 ranks on 2 hosts") && contains("No problem found") && !contains("loopback"));

  const Words spoiled = after_setup(
      "if [ $(hostname) = node1 ]; then export MOCK_DRIVER=535.1 NCCL_PROTO=LL; "
      "mount -n -t tmpfs -o size=64m tmpfs /dev/shm; fi");
  const Outcome report = run_distinit(mpirun("1+1") + spoiled, {"doctor"}, {}, 1);
  CHECK_THAT(report.out, contains("differ in NVIDIA driver") && contains("rank 1 (node1): 535.1"));
  CHECK_THAT(report.out, contains("differ in NCCL_PROTO"));
  CHECK_THAT(report.out, contains("rank 1 (node1): /dev/shm has"));
}

TEST_CASE("an unchanged PyTorch script runs under exec --torch on hosts of 2+1", "[long]") {
  const std::string python = source_path("build/python/bin/python");
  if (!std::filesystem::exists(python)) skip("no PyTorch; run scripts/install-deps torch");
  const Outcome job =
      run(mpirun("2+1") + Words{product_program("distinit"), "exec", "--torch", "--gpus=none",
                                "--deterministic", "--", python,
                                source_path("mpi_tests/programs/torchrun_script.py")});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "sum") == "6 6 6");
  CHECK(column(job, "local") == "0 1 0");
  CHECK(column(job, "threads") == "1 1 1");
}

}  // namespace
}  // namespace distinit::test
