#include <set>

#include "plan/gpus.hpp"
#include "plan/visible_devices.hpp"
#include "support/property.hpp"
#include "unit/made_up.hpp"

namespace distinit::test {
namespace {

using namespace detail;

/// A made-up GPU by its index, and any other entry as it is.
std::string short_name(const std::string& uuid) {
  return uuid.starts_with("GPU-0000000") ? uuid.substr(11, 1) : "'" + uuid + "'";
}

std::string visible_under(const GpuFacts& facts) {
  std::string text;
  for (const VisibleGpu& gpu : visible_gpus(facts)) text += short_name(gpu.device.uuid);
  return text;
}

/// Such as "0 1 -".
std::string assigned(const std::vector<RankFacts>& ranks) {
  std::string text;
  for (const RankPlan& plan : plan_machine(ranks)) {
    if (!text.empty()) text += ' ';
    if (plan.gpu.devices.empty()) text += plan.findings.errors.empty() ? '-' : '!';
    for (const Gpu& gpu : plan.gpu.devices) text += short_name(gpu.uuid);
  }
  return text;
}

std::size_t warning_count(const std::vector<RankFacts>& ranks) {
  std::size_t count = 0;
  for (const RankPlan& plan : plan_machine(ranks)) count += plan.findings.warnings.size();
  return count;
}

TEST_CASE("CUDA_VISIBLE_DEVICES is read as the driver reads it") {
  const auto [value, visible] =
      GENERATE(table<std::string, std::string>({{"", ""},
                                                {"2,1", "21"},
                                                {"0,2,-1,1", "02"},
                                                {"0,9,1", "0"},
                                                {"0,,1", "0"},
                                                {"-1", ""},
                                                {"NoDevFiles", ""},
                                                {"all", ""},
                                                {"0,1,0", ""},
                                                {"0, 1", "01"},
                                                {"+1", "1"},
                                                {"1x,2y", "12"},
                                                {"0-3", "0"},
                                                {"3\r", "3"},
                                                {"0,99999999999999999999", "0"},
                                                {"GPU-00000002,GPU-00000000-a", "20"},
                                                {"GPU-0000000", ""},
                                                {"GPU-00000001,GPU-ffff,GPU-00000002", "1"},
                                                {"GPU-00000001,GPU-00000001-aa", ""},
                                                {"GPU-00000001, GPU-00000002", "1"},
                                                {"0,GPU-00000001", "0"},
                                                {"GPU-00000001,0", "1"}}));
  CAPTURE(value);
  CHECK(visible_under(made_up_gpus(4, value)) == visible);
  CHECK(visible_under(made_up_gpus(4)) == "0123");
}

TEST_CASE("local rank i gets entry i, and sees only that") {
  const auto ranks = made_up_ranks(4, made_up_gpus(4));
  CHECK(assigned(ranks) == "0 1 2 3");
  CHECK(plan_machine(ranks)[1].gpu.visible_devices == made_up_uuid(1));
  CHECK(plan_machine(ranks)[1].gpu.devices[0].ordinal == 0);
  CHECK(assigned(made_up_ranks(2, made_up_gpus(5), {{"gpus_per_rank", "2"}})) == "01 23");
}

TEST_CASE("without GPUs a job runs on the CPU without a warning, unless it names one") {
  const auto ranks = made_up_ranks(2, made_up_gpus(0, "0,1"));
  CHECK(assigned(ranks) == "- -");
  CHECK(warning_count(ranks) == 0);
  CHECK(plan_machine(ranks)[0].gpu.visible_devices == "0,1");
  CHECK(assigned(made_up_ranks(1, {}, {{"gpus", "0"}})) == "!");
  CHECK(assigned(made_up_ranks(1, {}, {{"gpus", "free"}})) == "-");
}

TEST_CASE("tasks that each see one different GPU keep it") {
  auto ranks = made_up_ranks(8, made_up_gpus(8));
  const bool by_cgroup = GENERATE(false, true);
  for (RankFacts& rank : ranks) {
    rank.gpu.inherited = by_cgroup ? "0" : std::to_string(7 - rank.rank);
    if (by_cgroup) rank.gpu.devices = {GpuDevice(rank.gpu.devices[7 - rank.rank])};
  }
  CHECK(assigned(ranks) == "7 6 5 4 3 2 1 0");
  CHECK(warning_count(ranks) == 0);
}

TEST_CASE("a rank takes another GPU if its first choice is the only one that a peer sees") {
  auto ranks = made_up_ranks(2, made_up_gpus(2));
  ranks[1].gpu.inherited = "0";
  CHECK(assigned(ranks) == "1 0");
}

TEST_CASE("more ranks than GPUs do what gpu_overflow says") {
  const auto with = [](const char* policy) {
    return made_up_ranks(8, made_up_gpus(8, "0,1,2,3"), {{"gpu_overflow", policy}});
  };
  CHECK(assigned(with("hide-rank")) == "0 1 2 3 - - - -");
  CHECK(warning_count(with("hide-rank")) == 4);
  CHECK(plan_machine(with("hide-rank"))[4].gpu.visible_devices == "");
  CHECK_THAT(plan_machine(with("hide-rank"))[4].findings.warnings.at(0),
             contains("8 ranks but 4 GPUs") && contains("gpu_overflow=share"));
  CHECK(assigned(with("hide-host")) == "- - - - - - - -");
  CHECK(warning_count(with("hide-host")) == 8);
  CHECK(assigned(with("share")) == "0 0 1 1 2 2 3 3");
  CHECK(warning_count(with("share")) == 0);
  CHECK(assigned(with("error")) == "0 1 2 3 ! ! ! !");
}

TEST_CASE("the inherited order is kept, and no GPU outside the list is used") {
  CHECK(assigned(made_up_ranks(3, made_up_gpus(4, "3,1"))) == "3 1 -");
  CHECK(assigned(made_up_ranks(2, made_up_gpus(4, "GPU-00000002,GPU-00000000"))) == "2 0");
  CHECK(assigned(made_up_ranks(1, made_up_gpus(4, "3,1"), {{"gpus", "1"}})) == "1");
  CHECK(assigned(made_up_ranks(1, made_up_gpus(4, "3,1"), {{"gpus", "2"}})) == "!");
  CHECK(assigned(made_up_ranks(1, made_up_gpus(4, "3,1"), {{"gpus", made_up_uuid(0)}})) == "!");

  GpuFacts mig = made_up_gpus(2, "MIG-b,MIG-GPU-old/1/0");
  mig.devices[0].is_partitioned = true;
  mig.devices[0].slices = {{.uuid = "MIG-aa"}, {.uuid = "MIG-bb"}};
  CHECK(assigned(made_up_ranks(3, mig)) == "'MIG-bb' 'MIG-GPU-old/1/0' -");
  mig.inherited.reset();
  CHECK(assigned(made_up_ranks(3, mig)) == "'MIG-aa' 'MIG-bb' 1");
}

TEST_CASE("indices pass on unchanged where CUDA may count differently, or NVML does not work") {
  GpuFacts facts = made_up_gpus(4, "3,1");
  facts.devices[2].name = "B";
  CHECK(assigned(made_up_ranks(2, facts)) == "'3' '1'");
  CHECK(assigned(made_up_ranks(1, facts, {{"gpus", "free"}})) == "!");
  facts.counts_in_pci_order = true;
  CHECK(assigned(made_up_ranks(2, facts)) == "3 1");

  const auto without_nvml = made_up_ranks(2, {.inherited = "3,1", .nvml_problem = "broken"});
  CHECK(assigned(without_nvml) == "'3' '1'");
  CHECK(warning_count(without_nvml) == 2);
}

TEST_CASE("free takes the emptiest by one reading, and breaks ties at random") {
  auto ranks = made_up_ranks(2, made_up_gpus(4), {{"gpus", "free"}});
  std::set<std::string> assignments;
  for (ranks[0].tie_breaker = 0; ranks[0].tie_breaker < 20; ++ranks[0].tie_breaker)
    assignments.insert(assigned(ranks));
  CHECK(assignments.size() > 4);

  for (int gpu = 0; gpu < 4; ++gpu)
    ranks[0].gpu.devices[gpu].free_bytes = std::array{2U, 5U, 4U, 7U}[gpu] << 27U;
  ranks[1].gpu.devices[3].free_bytes = 0;
  CHECK(assigned(ranks) == "3 1");
  for (RankFacts& rank : ranks) rank.settings["gpus"] = {"free:0.5"};
  CHECK(assigned(ranks) == "1 3");
  for (RankFacts& rank : ranks) rank.settings["gpus"] = {"free:0.9"};
  CHECK(assigned(ranks) == "- -");
  CHECK(warning_count(ranks) == 2);
}

TEST_CASE("compute modes are respected") {
  GpuFacts facts = made_up_gpus(2);
  facts.devices[0].compute_mode = ComputeMode::prohibited;
  facts.devices[1].compute_mode = ComputeMode::exclusive;
  CHECK(assigned(made_up_ranks(1, facts)) == "1");
  CHECK(assigned(made_up_ranks(1, facts, {{"gpus", "0"}})) == "!");
  CHECK_THAT(
      plan_machine(made_up_ranks(2, facts, {{"gpu_overflow", "share"}}))[1].findings.errors.at(0),
      contains("exclusive"));
}

TEST_CASE("select leaves the variable alone, and a memory limit becomes bytes") {
  const RankPlan plan = plan_machine(made_up_ranks(
      2, made_up_gpus(4, "3,1"), {{"gpu_visibility", "select"}, {"gpu_memory_limit", "25%"}}))[1];
  CHECK(plan.gpu.visible_devices == "3,1");
  CHECK(plan.gpu.devices.at(0).ordinal == 1);
  CHECK(plan.gpu.devices.at(0).memory_limit_bytes == 1U << 28U);
  CHECK(plan_machine(made_up_ranks(1, made_up_gpus(1), {{"gpu_memory_limit", "2GiB"}}))[0]
            .findings.errors.size() == 1);
}

TEST_CASE("narrowing ahead of MPI_Init happens only where the plan will agree") {
  check_property([] {
    const int gpus = pick(0, 9);
    const int each = pick(1, 4);
    const auto ranks =
        made_up_ranks(pick(1, 9), made_up_gpus(gpus), {{"gpus_per_rank", std::to_string(each)}});
    const std::vector<RankPlan> plans = plan_machine(ranks);
    for (const RankFacts& rank : ranks) {
      const auto early = early_visible_devices(rank.launcher, rank.gpu, options_of(rank.settings));
      RC_ASSERT(early.has_value() == (gpus >= each * std::ssize(ranks)));
      if (early) RC_ASSERT(early == plans[rank.rank].gpu.visible_devices);
    }
  });
}

TEST_CASE(
    "no GPU is given twice or outside its rank's pool, and none is idle beside a rank that lacks "
    "one") {
  check_property([] {
    auto ranks = made_up_ranks(pick(1, 10), made_up_gpus(8));
    for (RankFacts& rank : ranks) {
      rank.gpu.inherited = "";
      for (int gpu = 0; gpu < 8; ++gpu)
        *rank.gpu.inherited += pick(0, 3) == 0 ? std::to_string(gpu) + "," : "";
    }
    const std::vector<RankPlan> plans = plan_machine(ranks);
    std::set<std::string> given;
    for (const RankFacts& rank : ranks) {
      for (const Gpu& gpu : plans[rank.rank].gpu.devices) {
        RC_ASSERT(given.insert(gpu.uuid).second);
        RC_ASSERT(rank.gpu.inherited->find(short_name(gpu.uuid)) != std::string::npos);
      }
    }
    for (const RankFacts& rank : ranks) {
      if (!plans[rank.rank].gpu.devices.empty()) continue;
      for (const VisibleGpu& gpu : visible_gpus(rank.gpu))
        RC_ASSERT(given.contains(gpu.device.uuid));
    }
  });
}

TEST_CASE("hosts that see a common GPU are one machine") {
  const std::vector<std::vector<std::uint64_t>> gpus{{1, 2}, {7}, {3}, {}, {2, 3}, {7}};
  CHECK(machines_of(gpus) == std::vector{0, 1, 0, 3, 0, 1});
}

/// How many warnings each rank gets, such as "100".
std::string warned(const std::vector<RankFacts>& ranks) {
  std::string text;
  for (const RankPlan& plan : plan_machine(ranks))
    text += std::to_string(plan.findings.warnings.size());
  return text;
}

TEST_CASE("mixed GPU models cause a warning, and equal ones do not") {
  GpuFacts facts = made_up_gpus(3);
  SECTION("a small card that stays idle") {
    facts.devices[2].name = "Display";
    facts.devices[2].total_bytes /= 8;
    CHECK(warned(made_up_ranks(2, facts)) == "00");
    CHECK(warned(made_up_ranks(3, facts)) == "001");
    CHECK(warned(made_up_ranks(3, facts, {{"gpus", "0,1,2"}})) == "000");
    auto alone = made_up_ranks(1, facts);
    alone[0].launcher = {};
    CHECK(warned(alone) == "0");
  }
  SECTION("another model of the same size, also where each rank is shown only its own") {
    facts.devices[1].name = "B";
    auto ranks = made_up_ranks(2, facts);
    CHECK(warned(ranks) == "11");
    for (RankFacts& rank : ranks) rank.gpu.inherited = made_up_uuid(rank.rank);
    CHECK(warned(ranks) == "11");
  }
  SECTION("one model, with and without ECC") {
    facts.devices[0].total_bytes -= facts.devices[0].total_bytes / 16;
    CHECK(warned(made_up_ranks(3, facts)) == "000");
  }
  SECTION("MIG devices of two sizes") {
    facts.devices.resize(1);
    facts.devices[0].is_partitioned = true;
    facts.devices[0].slices = {{.uuid = "MIG-a", .total_bytes = 1U << 20U},
                               {.uuid = "MIG-b", .total_bytes = 1U << 22U}};
    CHECK(warned(made_up_ranks(2, facts)) == "10");
  }
  SECTION("indices that cannot be identified, once they are too many for one model") {
    facts.devices[1].name = "B";
    facts.inherited = "0,1,2";
    CHECK(warned(made_up_ranks(2, facts)) == "00");
    CHECK(warned(made_up_ranks(3, facts)) == "111");
  }
}

TEST_CASE("a GPU in MIG mode without a device is named if that leaves the rank on the CPU") {
  GpuFacts facts = made_up_gpus(2);
  facts.devices[0].is_partitioned = true;
  CHECK(warned(made_up_ranks(1, facts)) == "0");
  facts.devices.pop_back();
  CHECK(warned(made_up_ranks(1, facts)) == "1");
  facts.inherited = "-1";
  CHECK(warned(made_up_ranks(1, facts)) == "0");
}

TEST_CASE("a job on part of a host's ranks avoids the others' GPUs, or warns") {
  const auto upper_half = [](const GpuFacts& facts, const OptionTexts& options = {}) {
    auto ranks = made_up_ranks(2, facts, options);
    for (RankFacts& rank : ranks)
      rank.launcher = {"mpirun", true, rank.rank + 2, 4, rank.rank + 2, 4};
    return ranks;
  };
  CHECK(assigned(upper_half(made_up_gpus(4))) == "2 3");
  CHECK(assigned(upper_half(made_up_gpus(8), {{"gpus_per_rank", "2"}})) == "45 67");
  CHECK(warned(upper_half(made_up_gpus(2))) == "11");
  CHECK(warned(upper_half(made_up_gpus(4), {{"gpus", "free"}})) == "11");
  CHECK(assigned(upper_half(made_up_gpus(4), {{"gpus", "1,0"}})) == "1 0");
  CHECK(warned(upper_half(made_up_gpus(4), {{"gpus", "1,0"}})) == "00");
  CHECK(warned(upper_half(made_up_gpus(4, "2,3"))) == "00");
}

}  // namespace
}  // namespace distinit::test
