// Formats the ranks' stack traces for the warning about a stuck job, and merges equal ones.

#include "watch/stacks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Lines = std::vector<std::string>;

constexpr std::size_t longest_line = 240;
constexpr std::size_t outer_frames_shown = 12;
constexpr std::size_t inner_frames_shown = 24;
constexpr std::size_t most_stacks = 6;
constexpr std::size_t most_histories = 3;

/// Takes the frames from faulthandler's output, and returns them outermost first.
Lines python_lines(std::string_view dump) {
  Lines lines;
  for (const std::string_view line : split(dump, '\n')) {
    const std::size_t function = line.rfind(" in ");
    if (!line.starts_with("  File ") || function == std::string_view::npos) continue;
    lines.push_back(fmt::format("{},{}", trimmed(line.substr(0, function)), line.substr(function)));
  }
  std::ranges::reverse(lines);
  return lines;
}

/// Returns the native frames that are worth showing. It drops those of distinit's wait loop, of the
/// Python interpreter, and of the callers of `main`.
std::span<const Frame> frames_to_show(std::span<const Frame> frames, bool has_python,
                                      bool is_waiting) {
  const auto innermost = [&frames](std::string_view name) {
    return std::ranges::find_if(
        frames, [name](const Frame& frame) { return frame.function.starts_with(name); });
  };
  if (const auto wait = innermost("distinit::detail::Progress::");
      is_waiting && wait != frames.end()) {
    if (has_python) return {};
    const auto is_callers = [&](const Frame& frame) { return frame.module != wait->module; };
    frames = {std::find_if(wait, frames.end(), is_callers), frames.end()};
  }
  if (auto end = innermost("_PyEval_EvalFrame"); has_python && end != frames.end()) {
    while (end != frames.begin() && std::prev(end)->module == end->module) --end;
    return {frames.begin(), end};
  }
  const auto main = std::ranges::find(frames, "main", &Frame::function);
  return {frames.begin(), main == frames.end() ? main : std::next(main)};
}

std::string line_of(const Frame& frame) {
  std::string function = frame.function.empty() ? "?" : frame.function;
  if (function.size() > longest_line) function.replace(longest_line, std::string::npos, "...");
  return fmt::format("{} ({})", function, frame.source.empty() ? frame.module : frame.source);
}

std::string indented(std::string_view lines, int depth) {
  std::string text;
  for (const std::string_view line : split(lines, '\n'))
    text += fmt::format("\n{:{}}{}", "", 2 * depth, line);
  return text;
}

/// Groups the ranks that have equal text. The smallest group comes first.
std::vector<std::vector<int>> merged(std::span<const int> ranks, const auto& text_of) {
  std::map<std::string_view, std::vector<int>> by_text;
  for (const int rank : ranks) by_text[text_of(rank)].push_back(rank);
  std::vector<std::vector<int>> groups;
  groups.reserve(by_text.size());
  for (auto& [text, group] : by_text) groups.push_back(std::move(group));
  std::ranges::sort(groups, {},
                    [](const auto& group) { return std::pair(group.size(), group[0]); });
  return groups;
}

std::string describe_histories(std::span<const std::optional<RankStack>> all,
                               std::span<const int> ranks, const HostMap& host_map) {
  const auto groups =
      merged(ranks, [&](int rank) -> std::string_view { return all[rank]->last_calls; });
  std::string text;
  for (const auto& group : std::span(groups).first(std::min(groups.size(), most_histories))) {
    text += fmt::format("\n    last calls{}:{}",
                        groups.size() > 1 ? " of " + host_map.describe(group) : "",
                        indented(all[group[0]]->last_calls, /*depth=*/3));
  }
  if (groups.size() > most_histories) text += "\n    the other ranks made other calls";
  return text;
}

}  // namespace

std::string_view python_frames_of(pthread_t thread, std::string_view all_threads) {
  const std::size_t start = all_threads.find(fmt::format("Thread 0x{:016x} ", thread));
  if (start == std::string_view::npos) return "";
  return all_threads.substr(start, all_threads.find("\n\n", start) - start);
}

Lines describe_stack(std::span<const Frame> frames, std::string_view python, bool is_waiting) {
  Lines lines = python_lines(python);
  const std::span shown = frames_to_show(frames, !lines.empty(), is_waiting);
  for (std::size_t depth = shown.size(); depth-- > 0;) {
    // A run of frames without names says no more than one.
    std::string line = line_of(shown[depth]);
    if (!shown[depth].function.empty() || lines.empty() || lines.back() != line)
      lines.push_back(std::move(line));
  }
  if (lines.size() > outer_frames_shown + inner_frames_shown + 1) {
    const std::size_t left_out = lines.size() - outer_frames_shown - inner_frames_shown;
    lines[outer_frames_shown] = fmt::format("... {} more frames ...", left_out);
    lines.erase(lines.begin() + outer_frames_shown + 1, lines.end() - inner_frames_shown);
  }
  return lines;
}

std::string describe_job(std::span<const std::optional<RankStack>> ranks, std::span<const int> late,
                         const HostMap& host_map) {
  std::vector<int> answering;
  std::vector<int> silent;
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    (ranks[rank] ? answering : silent).push_back(rank);
  std::vector<bool> is_late(ranks.size());
  for (const int rank : late) is_late[rank] = true;

  auto groups = merged(answering, [&](int rank) -> std::string_view { return ranks[rank]->stack; });
  std::ranges::stable_partition(groups, [&](const std::vector<int>& group) {
    return std::ranges::any_of(group, [&](int rank) { return is_late[rank]; });
  });
  // The last group is always kept, since it is the largest and shows the usual stack.
  std::vector<int> left_out;
  while (groups.size() > most_stacks) {
    const auto dropped = groups.end() - 2;
    left_out.insert(left_out.end(), dropped->begin(), dropped->end());
    groups.erase(dropped);
  }

  std::string text;
  if (!silent.empty()) {
    text = fmt::format(
        "\n  {}: no answer. Such a rank is stopped, dead or cut off, or runs MPI without threads",
        host_map.describe(silent));
  }
  for (const std::vector<int>& group : groups) {
    text += fmt::format("\n  {}, most recent call last:{}{}", host_map.describe(group),
                        indented(ranks[group[0]]->stack, /*depth=*/2),
                        describe_histories(ranks, group, host_map));
  }
  if (!left_out.empty()) text += fmt::format("\n  {}: other stacks", host_map.describe(left_out));
  return text;
}

}  // namespace distinit::detail
