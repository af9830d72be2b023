#include "cli/check/rank_traces.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "support/fail.hpp"
#include "support/file_size_signal.hpp"
#include "support/text.hpp"
#include "trace/traced_step.hpp"

namespace distinit::cli {
namespace {

using detail::fail_input;

/// The files that the ranks wrote, in the order of the ranks.
std::vector<std::filesystem::path> rank_traces_of(const Attempt& attempt) {
  const std::filesystem::path folder = attempt.files.tracer_folder();
  if (!exists(folder / "torch"))
    fail_input("it never imported PyTorch\nLeave out --torch, and audit it or use --output.");
  std::multimap<int, std::filesystem::path> by_rank;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    if (!file.filename().string().starts_with("trace-")) continue;
    if (failure_of_process(attempt).empty() && end_of_file(file, /*bytes=*/1) != "\n")
      fail_input("a rank's trace is cut short\nCheck that the disk is not full.");
    by_rank.emplace(TraceReader::open(file).record().rank, file);
  }
  if (by_rank.empty()) {
    fail_input(
        "it never stepped an optimizer\nSteps are seen in torch.optim.Optimizer and its "
        "subclasses. For any other program, leave out --torch and use --output.");
  }

  std::vector<int> ranks;
  std::vector<std::filesystem::path> files;
  bool is_each_rank_once = true;
  for (const auto& [rank, file] : by_rank) {
    is_each_rank_once = is_each_rank_once && rank == std::ssize(ranks);
    ranks.push_back(rank);
    files.push_back(file);
  }
  if (!is_each_rank_once || std::ssize(ranks) < attempt.layout.ranks()) {
    fail_input(
        "the processes that stepped an optimizer were ranks {}, on layout {}\nThe launcher must "
        "start all ranks, and each rank must step its optimizer in a single process. All must see "
        "the current folder or "
        "that of --keep.",
        fmt::join(std::span(ranks).first(std::min<std::size_t>(ranks.size(), 16)), ", "),
        attempt.layout.text());
  }
  return files;
}

/// Joins the ranks' headers, and adds what only `check` knows about the run.
nlohmann::ordered_json merged_header(std::span<const std::filesystem::path> files,
                                     const Attempt& attempt, bool is_portable) {
  nlohmann::ordered_json header;
  nlohmann::ordered_json groups;
  for (const std::filesystem::path& file : files) {
    std::ifstream(file) >> header;
    groups.push_back(header.at("groups").at(0));
    groups.back()["hardware"]["cpu"] = attempt.cpu.name;
  }
  header["ranks"] = files.size();
  header["layout"] = attempt.layout.text();
  header["options"]["portable"] = is_portable ? "on" : "off";
  header["groups"] = groups;
  return header;
}

/// Copies the lines of all `files` in the order of their positions. Returns the number of records.
std::uint64_t merge_lines(std::span<const std::filesystem::path> files, std::ostream& merged) {
  std::vector<TraceReader> ranks;
  ranks.reserve(files.size());
  for (const std::filesystem::path& file : files) ranks.push_back(TraceReader::open(file));
  std::uint64_t records = 0;
  bool has_gradients = false;
  for (;;) {
    TraceReader& next = *std::ranges::min_element(ranks, {}, [](const TraceReader& rank) {
      return std::pair(rank.at_end(), rank.position());
    });
    if (next.at_end()) break;
    const std::string& name = next.record().name;
    // The tracer gives the digest 0 to a tensor whose values it cannot read.
    if (name.starts_with(prefix_of(Role::weights)) && next.line().tracer->digest == 0) {
      fail_input(
          "the values of {} cannot be read\nOnly plain tensors and DTensors can be traced. Leave "
          "out --torch, and use --output.",
          detail::in_quotes(name));
    }
    has_gradients = has_gradients || name.starts_with(prefix_of(Role::gradients));
    merged << next.text() << '\n';
    records += next.line().ends_step() ? 0 : 1;
    next.advance();
  }
  if (!has_gradients)
    fail_input("no parameter had a gradient when its optimizer stepped\nCall backward() first.");
  return records;
}

}  // namespace

void merge_rank_traces(const Attempt& attempt, bool is_portable) {
  const std::vector<std::filesystem::path> files = rank_traces_of(attempt);
  const detail::FileSizeSignalGuard guard;
  std::ofstream merged(attempt.files.trace(), std::ios::binary);
  merged << merged_header(files, attempt, is_portable).dump() << '\n';
  const std::uint64_t records = merge_lines(files, merged);
  if (failure_of_process(attempt).empty())
    merged << fmt::format(R"({{"type":"end","records":{}}})", records) << '\n';
  merged.close();
  if (!merged) {
    fail_input("cannot write the trace {}: {}", detail::in_quotes(attempt.files.trace().string()),
               detail::system_message(errno));
  }
  for (const std::filesystem::path& file : files) std::filesystem::remove(file);
}

}  // namespace distinit::cli
