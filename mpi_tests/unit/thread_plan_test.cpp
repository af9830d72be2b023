#include "plan/variables.hpp"
#include "support/catch.hpp"
#include "unit/made_up.hpp"

namespace distinit::test {
namespace {

using namespace detail;

std::vector<int> intra_op_counts(const std::vector<RankFacts>& ranks) {
  std::vector<int> counts;
  for (const RankPlan& plan : plan_machine(ranks)) counts.push_back(plan.threads.intra_op);
  return counts;
}

TEST_CASE("a CPU quota is split among the ranks in its group") {
  auto ranks = made_up_ranks(2);
  CHECK(intra_op_counts(ranks) == std::vector{4, 4});
  for (RankFacts& rank : ranks) rank.cpu.quotas = {{"job", 4}};
  CHECK(intra_op_counts(ranks) == std::vector{2, 2});
  ranks[0].cpu.quotas = {{"first", 3}};
  CHECK(intra_op_counts(ranks) == std::vector{3, 4});
  ranks[1].cpu.quotas.push_back({"parent", 0.5});
  CHECK(intra_op_counts(ranks) == std::vector{3, 1});
}

TEST_CASE("ranks bound to one core each get one thread, and one hint") {
  auto ranks = made_up_ranks(2);
  for (RankFacts& rank : ranks) rank.cpu = made_up_cpus(rank.rank, 1, 64);
  const std::vector<RankPlan> plans = plan_machine(ranks);
  CHECK(intra_op_counts(ranks) == std::vector{1, 1});
  REQUIRE(plans[0].findings.warnings.size() == 1);
  CHECK_THAT(plans[0].findings.warnings[0], contains("--bind-to none"));
  CHECK(plans[1].findings.warnings.empty());

  for (RankFacts& rank : ranks) rank.cpu.machine_cpus = 2;
  CHECK(plan_machine(ranks)[0].findings.warnings.empty());
}

TEST_CASE("cores are split only among the ranks that share them") {
  auto ranks = made_up_ranks(4);
  for (RankFacts& rank : ranks) rank.cpu = made_up_cpus(rank.rank / 2 * 16, 16, 32);
  CHECK(intra_op_counts(ranks) == std::vector{8, 8, 8, 8});
  ranks[3].cpu = made_up_cpus(24, 8, 32);
  CHECK(intra_op_counts(ranks) == std::vector{8, 8, 12, 4});
}

TEST_CASE("SMT siblings count as one core, and thirds add up") {
  auto ranks = made_up_ranks(1);
  ranks[0].cpu.cores = {0, 1, 2, 3, 0, 1, 2, 3};
  CHECK(intra_op_counts(ranks) == std::vector{4});
  ranks = made_up_ranks(3);
  for (RankFacts& rank : ranks) rank.cpu = made_up_cpus(0, 6, 6);
  CHECK(intra_op_counts(ranks) == std::vector{2, 2, 2});
}

TEST_CASE("the first rule that applies gives the thread counts") {
  const auto plan_with = [](const OptionTexts& options, std::optional<std::string> openmp) {
    auto ranks = made_up_ranks(1, {}, options);
    ranks[0].cpu.omp_num_threads = std::move(openmp);
    const RankPlan plan = plan_machine(ranks)[0];
    return std::vector{plan.threads.intra_op, plan.threads.inter_op,
                       static_cast<int>(plan.findings.warnings.size())};
  };
  CHECK(
      plan_with(
          {{"allow_parallel_threads", "off"}, {"intra_op_threads", "5"}, {"inter_op_threads", "5"}},
          "3") == std::vector{1, 1, 0});
  CHECK(plan_with({{"intra_op_threads", "5"}, {"deterministic", "on"}}, "3") ==
        std::vector{5, 2, 0});
  CHECK(plan_with({{"deterministic", "on"}}, "3") == std::vector{1, 1, 1});
  CHECK(plan_with({{"inter_op_threads", "6"}}, "3,2") == std::vector{3, 6, 0});
  CHECK(plan_with({}, "many") == std::vector{8, 2, 1});
  CHECK(plan_with({}, std::nullopt) == std::vector{8, 2, 0});
}

TEST_CASE("children get the planned counts, and the user's other variables are kept") {
  const auto ranks =
      made_up_ranks(1, made_up_gpus(1), {{"deterministic", "on"}, {"gpu_memory_limit", "256"}});
  const Environment inherited{
      {"MKL_NUM_THREADS", "9"}, {"CUBLAS_WORKSPACE_CONFIG", ":16:8"}, {"XLA_FLAGS", "--own"}};
  const Environment variables = variables_for(plan_machine(ranks)[0], options_of(ranks[0].settings),
                                              inherited, Target::own_process);
  CHECK(variables.at("MKL_NUM_THREADS") == "1");
  CHECK(variables.at("NVIDIA_TF32_OVERRIDE") == "0");
  CHECK(variables.at("TF_FORCE_GPU_ALLOW_GROWTH") == "true");
  CHECK(variables.at("XLA_PYTHON_CLIENT_MEM_FRACTION") == "0.250000");
  CHECK(variables.at("XLA_FLAGS") == "--own --xla_gpu_deterministic_ops=true");
  CHECK(variables.at("FLASH_ATTENTION_DETERMINISTIC") == "1");
  CHECK(!variables.contains("CUBLAS_WORKSPACE_CONFIG"));
}

}  // namespace
}  // namespace distinit::test
