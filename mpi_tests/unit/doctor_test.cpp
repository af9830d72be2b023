#include "cli/doctor/diagnosis.hpp"
#include "plan/rendezvous.hpp"
#include "support/catch.hpp"
#include "unit/made_up.hpp"

namespace distinit::test {
namespace {

/// Two healthy hosts of two ranks.
struct MadeUpCluster {
  std::vector<detail::RankFacts> ranks = made_up_ranks(4);
  std::vector<cli::Survey> surveys;

  MadeUpCluster() {
    for (detail::RankFacts& rank : ranks) {
      rank.node_rank = rank.rank / 2;
      rank.host = fmt::format("node{}", rank.node_rank);
      surveys.push_back({.traits = {{"MPI version", "Open MPI v4.1.4"}, {"CPU model", "A"}},
                         .addresses = {fmt::format("eth0 10.0.0.{}", rank.node_rank + 1)},
                         .named = {fmt::format("10.0.0.{}", rank.node_rank + 1)},
                         .boot_id = rank.host,
                         .free_shm_bytes = 1U << 30U});
    }
  }

  /// A line for each finding.
  [[nodiscard]] std::string findings() const {
    std::string text;
    for (const cli::Diagnosis& found : cli::diagnose({plan_job(ranks), surveys})) {
      text += fmt::format("{} on {}: {} -> {}\n", found.check, found.ranks.size(), found.message,
                          found.remedy);
    }
    return text;
  }
};

TEST_CASE_METHOD(MadeUpCluster, "doctor compares what must agree, and only that") {
  surveys[0].variables = {{"NCCL_DEBUG", "INFO"}, {"NCCL_SOCKET_IFNAME", "eth0"}};
  surveys[0].traits["NVIDIA driver"] = "580.0";
  CHECK(findings().empty());

  surveys[2].traits["CPU model"] = surveys[3].traits["CPU model"] = "B";
  surveys[1].variables["NCCL_ALGO"] = "Ring";
  CHECK_THAT(findings(), contains("ranks 0-1 (node0): A\n  ranks 2-3 (node1): B"));
  CHECK_THAT(findings(), contains("rank 1 (node0): 'Ring'"));
  CHECK_THAT(findings(), contains("mpirun -x NCCL_ALGO"));
}

TEST_CASE_METHOD(MadeUpCluster, "doctor finds one-core binding once, also when deterministic") {
  const std::string deterministic = GENERATE("on", "off");
  for (detail::RankFacts& rank : ranks) {
    rank.cpu = made_up_cpus(rank.rank % 2, 1, 64);
    rank.settings["deterministic"] = {deterministic};
  }
  CHECK(findings() ==
        "one-core on 4: bound to 1 of 64 cores, which all its threads and data loaders have to "
        "share -> Use mpirun --bind-to none\n");
}

TEST_CASE_METHOD(MadeUpCluster, "doctor finds that Open MPI drops a UCX without threads") {
  surveys[2].ucx_lacks_threads = true;
  CHECK_THAT(findings(), contains("ucx-without-threads on 1") && contains("--enable-mt"));
  surveys[2].variables["OMPI_MCA_pml"] = "cm";
  CHECK(findings().empty());
}

TEST_CASE_METHOD(MadeUpCluster, "doctor finds a quota and a small /dev/shm") {
  ranks[0].cpu.quotas = ranks[1].cpu.quotas = {{"job", 2.5}};
  surveys[2].free_shm_bytes = 64U << 20U;
  CHECK_THAT(findings(), contains("cpu-quota on 2: a CPU quota allows 2.5 of the 8 visible cores"));
  CHECK_THAT(findings(), contains("small-shm on 1: /dev/shm has 64 MiB"));
}

TEST_CASE_METHOD(MadeUpCluster, "doctor finds a clashing interface unless MPI excludes it") {
  for (cli::Survey& survey : surveys) survey.addresses.emplace_back("docker0 172.17.0.1");
  CHECK_THAT(findings(), contains("--mca btl_tcp_if_exclude lo,docker0"));
  for (cli::Survey& survey : surveys)
    survey.variables["OMPI_MCA_btl_tcp_if_exclude"] = "lo,docker0";
  CHECK(findings().empty());
}

TEST_CASE_METHOD(MadeUpCluster, "a clash that MPI may be avoiding is only a note") {
  const auto urgency = [&] { return cli::diagnose({plan_job(ranks), surveys}).at(0).severity; };
  for (cli::Survey& survey : surveys) survey.addresses.emplace_back("docker0 172.17.0.1");
  CHECK(urgency() == cli::Urgency::problem);
  const int way = GENERATE(0, 1, 2);
  for (cli::Survey& survey : surveys) {
    if (way == 0) survey.variables["OMPI_MCA_btl_tcp_if_exclude"] = "172.17.0.0/16";
    if (way == 1) survey.variables["OMPI_MCA_pml"] = "ucx";
    if (way == 2) survey.traits["MPI version"] = "MPICH Version: 4.0";
  }
  CHECK(urgency() == cli::Urgency::note);
}

TEST_CASE_METHOD(MadeUpCluster, "doctor cuts a slow MPI_Init only where no fabric would be lost") {
  for (cli::Survey& survey : surveys) survey.mpi_init_seconds = 1.25;
  CHECK_THAT(findings(), contains("MPI_Init took 1.25 s") && contains("--mca pml ob1"));
  surveys[3].has_fabric = true;
  CHECK(findings().empty());
}

TEST_CASE_METHOD(MadeUpCluster, "doctor notes a host name that leaves Gloo on loopback") {
  surveys[2].named = GENERATE(std::vector<std::string>{}, std::vector<std::string>{"::1"},
                              std::vector<std::string>{"127.0.1.1", "10.0.0.2"});
  CHECK_THAT(findings(), contains("loopback-host-name on 1"));
  surveys[2].variables["GLOO_SOCKET_IFNAME"] = "eth0";
  CHECK(findings().empty());
}

TEST_CASE_METHOD(MadeUpCluster, "doctor notes containers of one machine only if they crowd it") {
  for (cli::Survey& survey : surveys) survey.boot_id = "one";
  CHECK_THAT(findings(), contains("shared-cores on 4") && contains("16 threads on 8 cores"));
  SECTION("with cores of their own") {
    for (detail::RankFacts& rank : ranks) rank.cpu = made_up_cpus(4 * rank.node_rank, 4, 8);
  }
  SECTION("with few threads") {
    for (detail::RankFacts& rank : ranks) rank.settings["intra_op_threads"] = {"2"};
  }
  CHECK(findings().empty());
}

TEST_CASE("MASTER_ADDR is an address that the other hosts can reach") {
  std::vector<detail::HostNetwork> hosts{
      {{"docker0 172.17.0.1", "eno1 192.0.2.5", "ib0 10.1.0.1", "virbr0 10.1.0.3"}},
      {{"docker0 172.17.0.1", "ib0 10.1.0.2"}}};
  const auto address_if_named = [&](const char* named) {
    hosts[0].named = {named};
    return detail::reachable_address(hosts);
  };
  CHECK(address_if_named("127.0.1.1") == "10.1.0.1");
  CHECK(address_if_named("172.17.0.1") == "10.1.0.1");
  CHECK(address_if_named("192.0.2.5") == "192.0.2.5");
  hosts[0] = {};
  CHECK_FALSE(detail::reachable_address(hosts));
}

TEST_CASE("Gloo's interface is the one on the network of MASTER_ADDR") {
  const detail::HostNetwork first{{"docker0 172.17.0.1", "eno1 192.0.2.5", "ib0 10.1.0.1"}};
  const detail::HostNetwork other{{"docker0 172.17.0.1", "eth0 192.0.2.6", "ib1 10.1.0.2"}};
  CHECK(detail::interface_towards(first, first, "10.1.0.1") == "ib0");
  CHECK(detail::interface_towards(other, first, "10.1.0.1") == "ib1");
  CHECK(detail::interface_towards(other, first, "192.0.2.5") == "eth0");
  CHECK_FALSE(detail::interface_towards({{"docker0 172.17.0.1"}}, first, "10.1.0.1"));
}

}  // namespace
}  // namespace distinit::test
