#include <filesystem>

#include "support/checking.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

TEST_CASE("check simulates hosts, from a copy of the program alone, and its options reach them") {
  skip_without_hosts();
  const ScratchFolder folder;
  std::filesystem::copy_file(product_program("distinit"), folder.path("distinit"));
  const auto report =
      report_in(run({folder.path("distinit"), "check", "--json", "--layouts", "2+1,1+1+2", "--seed",
                     "7", "--", test_program("planted_fault")},
                    {"DISTINIT_GPU_OVERFLOW=error", "SLURM_JOBID=1",
                     "OMPI_MCA_btl_tcp_if_include=ib0", "LD_LIBRARY_PATH=" + build_path("lib")}),
                0, "identical");
  const auto& trace = report["runs"][2]["trace"];
  CHECK(trace["layout"] == "1+1+2");
  CHECK(trace["seed"] == "7");
  CHECK(trace["settings"]["options.gpu_overflow"] == "error");
}

TEST_CASE("check names the host of a rank that disagrees") {
  skip_without_hosts();
  const auto report = report_in(run_check({"--json", "--layouts", "1+2", "--seed", "7", "--",
                                           test_program("planted_fault"), "flip"}),
                                1, "ranks_disagree");
  CHECK_THAT(report["divergence"]["message"].get<std::string>(),
             contains("rank 1 (node1) differs"));
}

TEST_CASE("check runs on the hosts of a host file") {
  if (!is_open_mpi()) skip("the host file is in Open MPI's format");
  skip_without_hosts();
  // It stands in for the launcher on the head of three hosts, which the real one then reaches.
  const ScratchFolder folder;
  const std::string head = folder.write("head", R"(#!/bin/sh
[ "$1" = --version ] && exit
shift 2
unset MPIRUN
exec "$@"
)");
  std::filesystem::permissions(head, std::filesystem::perms::owner_all);
  const std::string hosts =
      folder.write("hosts", "node2 slots=1\r\n# node0 is down\r\nnode1:8\r\n");
  const auto report =
      report_in(run({source_path("scripts/on-hosts"), "1,1,1", product_program("distinit"), "check",
                     "--json", "--layouts", "2,2+1", "--seed", "7", "--hostfile", hosts, "--keep",
                     folder.path("kept"), "--", test_program("planted_fault")},
                    {"MPIRUN=" + head}),
                0, "identical");
  CHECK(report["runs"][2]["trace"]["layout"] == "2+1");
  CHECK_THAT(read_file(folder.path("kept/3-layout-2+1/trace.jsonl")),
             contains(R"("hosts":["node2","node1"])"));
}

TEST_CASE("Ctrl-C leaves no rank behind") {
  skip_without_hosts();
  const std::string layout = GENERATE("2", "1+1");
  // Each rank holds a shared lock while it lives, so getting it for ourselves shows that none does.
  const ScratchFolder folder;
  const Outcome outcome = run({"bash", "-c", R"(
    cd "$0" && touch lock && mkdir tmp || exit
    TMPDIR=$PWD/tmp "$1" check --layouts "$2" -- flock -s "$PWD/lock" sh -c "mktemp $PWD/rank.XXXXXX; exec sleep 600" &
    until [[ $(ls | grep -c ^rank) == 2 ]]; do sleep 0.05; done
    flock -n lock true || echo held
    kill -INT $!
    wait $!
    echo "status $?"
    flock -n lock true && echo free
    ls tmp | grep distinit)",
                               folder.path(), product_program("distinit"), layout},
                              {"OMPI_MCA_oob_tcp_if_include=lo"});
  INFO(outcome);
  CHECK(outcome.out == "held\nstatus 130\nfree\n");
}

}  // namespace
}  // namespace distinit::test
