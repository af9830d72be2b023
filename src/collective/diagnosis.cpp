#include "collective/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Takes "NUMBER " off the front.
std::uint64_t take_number(std::string_view& bytes) {
  const std::size_t end = std::min(bytes.find(' '), bytes.size());
  const auto number = parse_number<std::uint64_t>(bytes.substr(0, end));
  bytes.remove_prefix(std::min(end + 1, bytes.size()));
  return number.value_or(0);
}

template <class Ranks, class Text>
std::string fold_each(const Ranks& ranks, const Roster& roster, Text text_of) {
  std::vector<std::string> texts(ranks.size());
  std::ranges::transform(ranks, texts.begin(), text_of);
  return roster.fold(texts);
}

/// Those that left come first, since they are the cause.
Verdict departure(Answers ranks, const Roster& roster) {
  std::string message = fold_each(ranks, roster, [](const auto& rank) {
    if (!rank || !rank->is_leaving) return std::string();
    return rank->failure.empty() ? rank->activity + " while others went on" : rank->failure;
  });
  const std::string others = fold_each(ranks, roster, [](const auto& rank) {
    return rank && !rank->is_leaving
               ? fmt::format("waiting in {} (collective {})", rank->activity, rank->sequence)
               : "";
  });
  if (!others.empty()) message += "\n  " + others;
  return {ErrorKind::rank_left, std::move(message)};
}

std::vector<int> silent_ranks(Answers answers) {
  std::vector<int> silent;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (!answers[rank]) silent.push_back(rank);
  }
  return silent;
}

}  // namespace

std::string RankState::encode() const {
  return fmt::format("{} {:d} {:d} {} {} {}{}", sequence, is_leaving, is_optional,
                     static_cast<int>(failure_kind), activity.size(), activity, failure);
}

RankState RankState::decode(std::string_view bytes) {
  RankState state{.sequence = take_number(bytes)};
  state.is_leaving = take_number(bytes) == 1;
  state.is_optional = take_number(bytes) == 1;
  state.failure_kind = static_cast<ErrorKind>(take_number(bytes));
  const std::size_t length = take_number(bytes);
  state.activity = bytes.substr(0, length);
  state.failure = bytes.substr(state.activity.size());
  return state;
}

std::string Verdict::encode() const {
  return fmt::format("{} {}", static_cast<int>(kind), message);
}

Verdict Verdict::decode(std::string_view bytes) {
  const auto kind = static_cast<ErrorKind>(take_number(bytes));
  return {kind, std::string(bytes)};
}

Verdict diagnose_meeting(std::span<const RankState> ranks, const Roster& roster) {
  if (std::ranges::any_of(ranks, &RankState::is_optional)) return {};
  const auto leaving = std::ranges::count(ranks, true, &RankState::is_leaving);
  if (leaving > 0 && leaving < std::ssize(ranks)) {
    return departure(std::vector<std::optional<RankState>>(ranks.begin(), ranks.end()), roster);
  }
  const auto failed =
      std::ranges::find_if(ranks, [](const RankState& rank) { return !rank.failure.empty(); });
  if (failed != ranks.end())
    return {failed->failure_kind, fold_each(ranks, roster, &RankState::failure)};

  return {ErrorKind::mismatch,
          fmt::format("ranks made different calls as collective {}\n  {}\n  All ranks must make "
                      "the same calls in "
                      "the same order. To make one sum on different lines, give it one name.",
                      ranks.front().sequence, fold_each(ranks, roster, &RankState::activity))};
}

std::string describe_stall(const RankState& own, Seconds waited, Answers answers,
                           const Roster& roster) {
  const std::vector<int> silent = silent_ranks(answers);
  const std::string start = fmt::format("{} (collective {}) has waited {:.0f} s", own.activity,
                                        own.sequence, waited.count());
  if (silent.empty()) return start + ", though every rank has arrived";
  return fmt::format("{} for {}", start, roster.describe(silent));
}

Verdict diagnose_stall(const RankState& own, Seconds waited, Answers answers,
                       const Roster& roster) {
  if (!own.mpi_error.empty()) {
    const std::vector<int> silent = silent_ranks(answers);
    return {ErrorKind::system,
            with_own_name(fmt::format(
                "MPI failed in {} (collective {}): {}{}", own.activity, own.sequence, own.mpi_error,
                silent.empty() ? "" : ". There is no answer from " + roster.describe(silent)))};
  }
  if (own.is_leaving) return departure(answers, roster);
  const std::string_view cause =
      silent_ranks(answers).empty()
          ? "Some hosts cannot reach each other: run distinit doctor under the same launcher"
          : "Such a rank is stuck, stopped, dead or cut off. If it is only slow, raise "
            "collective_timeout";
  return {ErrorKind::timeout,
          fmt::format("timed out: {}. {}", describe_stall(own, waited, answers, roster), cause)};
}

}  // namespace distinit::detail
