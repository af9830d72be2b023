#include <set>

#include "options/settings.hpp"
#include "options/table.hpp"
#include "plan/plan.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

using namespace detail;
using namespace std::chrono_literals;

Options options_from(const Environment& environment, const OptionSources& sources = {}) {
  Findings findings;
  const Settings settings = read_settings(sources, environment, findings);
  REQUIRE(findings.errors == std::vector<std::string>{});
  return options_of(settings);
}

Findings findings_from(const Environment& environment, const OptionSources& sources = {}) {
  Findings findings;
  static_cast<void>(read_settings(sources, environment, findings));
  return findings;
}

/// Returns the words that are left.
std::vector<std::string> take_flags(std::vector<std::string> words, Flags& flags) {
  std::vector<char*> argv(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  auto argc = static_cast<int>(words.size());
  flags = Flags(argc, argv.data());
  REQUIRE(argv[argc] == nullptr);
  return {argv.begin(), argv.begin() + argc};
}

TEST_CASE("every option has its documented default") {
  const Options options = options_from({});
  CHECK(!options.seed);
  CHECK(!options.trace);
  CHECK(!options.stop_signals);
  CHECK(option_texts(options).size() == option_table().size() - 3);
  CHECK(options.deterministic == false);
  CHECK(options.gpus == "auto");
  CHECK(options.gpu_overflow == GpuOverflow::hide_rank);
  CHECK(options.gpu_memory_growth == true);
  CHECK(options.init_timeout == 300s);
  CHECK(options.collective_timeout == 1800s);
  CHECK(options.log_level == LogLevel::warn);
}

TEST_CASE("flags and code override variables, which override a program's defaults") {
  const Environment environment{{"DISTINIT_SEED", "2"}};
  OptionSources sources{.defaults = {.seed = 1}};
  CHECK(options_from({}, sources).seed == 1U);
  CHECK(options_from(environment, sources).seed == 2U);
  sources.code.seed = 0;
  CHECK(options_from(environment, sources).seed == 0U);
  sources.flags.set("seed", "4");
  CHECK(options_from(environment, sources).seed == 4U);
}

TEST_CASE("values ignore letter case and blanks, and an empty variable is unset") {
  const Options options = options_from({{"DISTINIT_GPU_OVERFLOW", " Hide-Host\r"},
                                        {"DISTINIT_DETERMINISTIC", "YES"},
                                        {"DISTINIT_GPUS", " 1, gpu-AB12 \r"},
                                        {"DISTINIT_GPU_MEMORY_LIMIT", "4 gib"},
                                        {"DISTINIT_INIT_TIMEOUT", "2MIN"},
                                        {"DISTINIT_TRACE", " Runs/A\r"},
                                        {"DISTINIT_SEED", " \r"}});
  CHECK(options.gpu_overflow == GpuOverflow::hide_host);
  CHECK(options.deterministic == true);
  CHECK(options.gpus == "1,GPU-ab12");
  CHECK(options.gpu_memory_limit == "4096MiB");
  CHECK(options.init_timeout == 120s);
  CHECK(options.trace == "Runs/A");
  CHECK(!options.seed);
  CHECK(options_from({{"DISTINIT_SEED", "18446744073709551615"}}).seed == UINT64_MAX);
  CHECK(options_from({{"DISTINIT_GPUS", "-1"}}).gpus == "none");
}

TEST_CASE("a bad value is an error that names the option, the value and what is allowed") {
  const auto [name, value] =
      GENERATE(table<std::string, std::string>({{"seed", "-1"},
                                                {"seed", "18446744073709551616"},
                                                {"seed", "4x"},
                                                {"deterministic", "maybe"},
                                                {"gpus", "0,0"},
                                                {"gpus", "0-3"},
                                                {"gpus", "free:1.5"},
                                                {"gpus", "free:nan"},
                                                {"gpus_per_rank", "0"},
                                                {"gpu_memory_limit", "120%"},
                                                {"gpu_memory_limit", "0.5"},
                                                {"intra_op_threads", "-2"},
                                                {"init_timeout", "-1"},
                                                {"init_timeout", "inf"},
                                                {"bind", "sockets"}}));
  const OptionSpec& spec = *find_option(name);
  const Findings findings = findings_from({{spec.variable(), value}});
  REQUIRE(findings.errors.size() == 1);
  CHECK_THAT(findings.errors[0], contains(name + " cannot be '" + value + "'") &&
                                     contains(spec.variable()) &&
                                     contains(std::string(spec.allowed)));
}

TEST_CASE("values from code are checked too") {
  CHECK(findings_from({}, {.code = {.gpus = "first", .intra_op_threads = -1, .init_timeout = -1s}})
            .errors.size() == 3);
}

TEST_CASE("an unknown variable is a warning with the nearest name") {
  const Findings findings = findings_from(
      {{"DISTINIT_GPU_OVERFLOWS", "share"}, {"distinit_seed", "1"}, {"DISTINIT_RANK_SEED", "1"}});
  REQUIRE(findings.warnings.size() == 2);
  CHECK_THAT(findings.warnings[0], contains("did you mean DISTINIT_GPU_OVERFLOW?"));
  CHECK_THAT(findings.warnings[1], contains("did you mean DISTINIT_SEED?"));
}

TEST_CASE("flags are taken out of a command line, up to two dashes") {
  Flags flags;
  CHECK(take_flags({"train", "--data", "a", "--seed", "7", "--deterministic", "b", "--gpus", "-1",
                    "--gpu-overflow=share", "--no-gpu-memory-growth", "--allow-parallel-threads",
                    "off", "--", "--seed", "8"},
                   flags) ==
        std::vector<std::string>{"train", "--data", "a", "b", "--", "--seed", "8"});
  const Options options = options_from({}, {.flags = flags});
  CHECK(options.seed == 7U);
  CHECK(options.deterministic == true);
  CHECK(options.gpus == "none");
  CHECK(options.gpu_overflow == GpuOverflow::share);
  CHECK(options.gpu_memory_growth == false);
  CHECK(options.allow_parallel_threads == false);

  CHECK(take_flags({"train", "--seed", "--steps"}, flags).size() == 2);
  CHECK_THAT(findings_from({}, {.flags = flags}).errors.at(0),
             contains("seed cannot be '' (from --seed)"));
}

TEST_CASE("a rank takes rank 0's value where it has none, and always for the job-wide options") {
  Findings findings;
  const Settings own{{"seed", {"5"}},
                     {"gpus", {"1"}},
                     {"trace", {"t"}},
                     {"deterministic", {"on", Origin::program_default}}};
  const Settings rank_zero{
      {"seed", {"0"}}, {"gpus", {"0"}}, {"bind", {"cores"}}, {"deterministic", {"off"}}};
  const Options options = options_of(with_rank_zero(own, rank_zero, findings));
  CHECK(options.seed == 0U);
  CHECK(options.gpus == "1");
  CHECK(options.bind == Bind::cores);
  CHECK(options.deterministic == false);
  CHECK(!options.trace);
  REQUIRE(findings.warnings.size() == 2);
  CHECK_THAT(findings.warnings[0], contains("seed '5'") && contains("is '0'"));
}

TEST_CASE("whatever an option accepts prints as text that reads back the same") {
  const std::vector<std::string> parts{"0", "1",   "7",  "50", ".",   ",",     " ",    "-", "%",
                                       "e", "GiB", "MB", "s",  "min", "free:", "GPU-", "on"};
  check_property([&] {
    std::string text;
    for (int count = pick(1, 5); count > 0; --count) text += *rc::gen::elementOf(parts);
    for (const OptionSpec& spec : option_table()) {
      Options first;
      Options second;
      if (!spec.field.parse(text, first)) continue;
      RC_ASSERT(spec.field.parse(*spec.field.print(first), second));
      RC_ASSERT(spec.field.print(first) == spec.field.print(second));
    }
  });
}

TEST_CASE("rank seeds keep their values") {
  CHECK(rank_seed(42, 3, SeedDerivation::offset) == 45);
  CHECK(rank_seed(UINT64_MAX, 2, SeedDerivation::offset) == 1);
  CHECK(rank_seed(42, 3, SeedDerivation::shared) == 42);
  CHECK(rank_seed(0, 0, SeedDerivation::hashed) == 0x5692161d00000000U);
  CHECK(rank_seed(42, 3, SeedDerivation::hashed) == 0x2704c31c60274c0U);
  CHECK(rank_seed(UINT64_MAX, 100000, SeedDerivation::hashed) == 0x69c4a7ebd8e83bedU);
}

TEST_CASE("with hashed, neighbouring master seeds share no rank seed, even in the low 32 bits") {
  const auto distinct_seeds = [](SeedDerivation derivation) {
    std::set<std::uint32_t> seeds;
    for (std::uint64_t master = 42; master < 142; ++master) {
      for (int rank = 0; rank < 1024; ++rank)
        seeds.insert(static_cast<std::uint32_t>(rank_seed(master, rank, derivation)));
    }
    return seeds.size();
  };
  CHECK(distinct_seeds(SeedDerivation::hashed) == 102400);
  CHECK(distinct_seeds(SeedDerivation::offset) == 1123);
}

}  // namespace
}  // namespace distinit::test
