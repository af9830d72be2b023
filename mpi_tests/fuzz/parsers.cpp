// libFuzzer targets for the parsers. FUZZ_TARGET names one; its inputs are in corpus/NAME.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <distinit/error.hpp>
#include <map>
#include <set>
#include <sstream>

#include "bootstrap/pmi_server.hpp"
#include "facts/cgroup.hpp"
#include "facts/launcher.hpp"
#include "options/table.hpp"
#include "plan/plan.hpp"
#include "support/text.hpp"
#include "trace/reader.hpp"
#include "trainer/safetensors.hpp"
#include "unit/made_up.hpp"

namespace {

using namespace distinit;
using namespace distinit::detail;

void expect(bool holds) {
  if (!holds) std::abort();
}

/// The input cut at line ends into exactly `count` parts.
std::vector<std::string_view> parts_of(std::string_view input, std::size_t count,
                                       char separator = '\n') {
  std::vector<std::string_view> parts = split(input, separator);
  parts.resize(count);
  return parts;
}

/// Each line is a word of a command line. What is accepted must read back unchanged.
void fuzz_options(std::string_view input) {
  std::vector<std::string> words{"program"};
  for (const std::string_view word : split(input, '\n')) words.emplace_back(word);
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  auto argc = static_cast<int>(words.size());

  Findings findings;
  const Options first = options_of(read_settings(
      {.flags = Flags(argc, argv.data())}, {{"DISTINIT_" + words[1], words.back()}}, findings));
  findings = {};
  const Options second = options_of(read_settings({.code = first}, {}, findings));
  expect(findings.errors.empty() && option_texts(first) == option_texts(second));
}

/// Two ranks' CUDA_VISIBLE_DEVICES, the option gpus, and letters that vary the machine.
void fuzz_devices(std::string_view input) {
  const auto parts = parts_of(input, 4);
  const auto has = [&](char letter) { return parts[3].find(letter) != std::string_view::npos; };
  GpuFacts machine = has('n') ? GpuFacts{.nvml_problem = "broken"} : test::made_up_gpus(4);
  if (!has('n') && has('k')) machine.devices[1].name = "B";
  if (!has('n') && has('m'))
    machine.devices[2] = {
        .uuid = "GPU-m", .name = "A", .is_partitioned = true, .slices = {{"MIG-a"}, {"MIG-b"}}};

  auto ranks = test::made_up_ranks(
      2, machine, {{"gpus", std::string(parts[2])}, {"gpus_per_rank", has('2') ? "2" : "1"}});
  for (RankFacts& rank : ranks) rank.gpu.inherited = parts[rank.rank];
  std::set<std::string> given;
  for (const RankPlan& plan : plan_machine(ranks)) {
    for (const Gpu& gpu : plan.gpu.devices) expect(given.insert(gpu.uuid).second);
  }
}

void fuzz_slurm(std::string_view input) {
  const auto parts = parts_of(input, 3);
  const LauncherFacts launcher =
      detect_launcher({{"SLURM_STEP_NUM_TASKS", "4"},
                       {"SLURM_STEP_TASKS_PER_NODE", std::string(parts[0])},
                       {"SLURM_NODEID", std::string(parts[1])},
                       {"SLURM_STEP_ID", std::string(parts[2])}});
  expect(launcher.local_size.value_or(0) >= 0);
}

/// /proc/self/cgroup, /proc/self/mountinfo and cpu.max, with '|' between them.
void fuzz_cgroup(std::string_view input) {
  const auto parts = parts_of(input, 3, '|');
  expect(cpu_cgroup_folders(parts[0], parts[1]).size() <= 257);
  expect(parse_cpu_quota(parts[2]).value_or(1) > 0);
}

void fuzz_trace(std::string_view input) {
  cli::TraceReader reader(std::make_unique<std::istringstream>(std::string(input)), "input");
  for (cli::Position last = reader.position(); !reader.at_end(); reader.advance()) {
    expect(std::exchange(last, reader.position()) <= reader.position());
  }
}

void fuzz_checkpoint(std::string_view input) {
  std::istringstream file{std::string(input)};
  for (const auto& entry : trainer::safetensors::read_header(file, "input").tensors) {
    expect(entry.size <= input.size() && entry.offset <= input.size() - entry.size);
    std::vector<std::byte> bytes(entry.size);
    trainer::safetensors::read_tensor(file, "input", entry, bytes);
  }
}

/// The first byte of each part chooses one of four clients of a job of two, which sends the rest.
/// Only client 3 needs a key. Parts are separated by '|'.
void fuzz_pmi(std::string_view input) {
  PmiServer server(2, "job");
  std::map<PmiServer::Client, LineBuffer> streams;
  for (const std::string_view part : split(input, '|')) {
    if (part.empty()) continue;
    const PmiServer::Client client = part.front() & 3;
    if (!streams.contains(client)) server.connect(client, client == 3 ? "key" : "");
    LineBuffer& stream = streams[client];
    stream.append(part.substr(1));
    bool is_kept = true;
    while (const auto line = is_kept ? stream.take_line() : std::nullopt)
      is_kept = server.receive(client, *line);
    server.announce_missing();
    for (const auto& [receiver, line] : server.take_replies()) {
      expect(streams.contains(receiver) && line.find('\n') == std::string::npos);
      expect(PmiMessage::parse(line).has_value());
    }
    if (is_kept && !stream.has_overflowed()) continue;
    server.disconnect(client);
    streams.erase(client);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using Targets = std::map<std::string_view, void (*)(std::string_view)>;
  static const char* const name = std::getenv("FUZZ_TARGET");
  static const auto target = Targets{
      {"options", fuzz_options}, {"devices", fuzz_devices}, {"slurm", fuzz_slurm},
      {"cgroup", fuzz_cgroup},   {"trace", fuzz_trace},     {"checkpoint", fuzz_checkpoint},
      {"pmi", fuzz_pmi}}.at(name != nullptr ? name : "");
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const Error& refusal) {
    expect(refusal.kind() == ErrorKind::input);
  }
  return 0;
}
