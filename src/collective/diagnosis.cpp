#include "collective/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>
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

/// Takes "LENGTH TEXT" off the front.
std::string take_text(std::string_view& bytes) {
  const std::size_t length = take_number(bytes);
  const std::string_view text = bytes.substr(0, length);
  bytes.remove_prefix(text.size());
  return std::string(text);
}

std::string describe_waiting(const RankState& rank) {
  return fmt::format("waiting in {} ({})", rank.activity, rank.place);
}

template <class Ranks, class Text>
std::string fold_each(const Ranks& ranks, const HostMap& host_map, Text text_of) {
  std::vector<std::string> texts(ranks.size());
  std::ranges::transform(ranks, texts.begin(), text_of);
  return host_map.fold(texts);
}

/// The error for ranks that exit while others wait. It lists the exiting ranks first, since they
/// are the cause.
Fault departure(Answers ranks, const HostMap& host_map) {
  // The rank that would log a shared error may not have looked at its `Work` yet.
  const bool is_logged =
      std::ranges::any_of(ranks, [](const auto& rank) { return rank && rank->has_logged; });
  std::string message = fold_each(ranks, host_map, [&](const auto& rank) {
    if (!rank || !rank->is_leaving) return std::string();
    if (!is_logged && !rank->shared_error.empty()) return rank->shared_error;
    return rank->failure.empty() ? rank->activity + " while others went on" : rank->failure;
  });
  const std::string others = fold_each(ranks, host_map, [](const auto& rank) {
    return rank && !rank->is_leaving ? describe_waiting(*rank) : "";
  });
  if (!others.empty()) message += "\n  " + others;
  return {ErrorKind::rank_left, std::move(message)};
}

/// Finds the cause of a wait. A missing rank may itself be waiting in another group, for ranks that
/// wait elsewhere too. The constructor follows those waits, breadth first, to the ranks at their
/// end.
struct WaitChain {
  WaitChain(const RankState& own, Answers answers) : lines(answers.size()) {
    std::vector<int> everyone(answers.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    std::vector<bool> is_seen(answers.size());
    std::vector<const RankState*> waits{&own};
    std::set<std::uint64_t> queues{own.queue};
    for (std::size_t depth = 0; depth < waits.size(); ++depth) {
      for (const int rank : waits[depth]->peers.empty() ? everyone : waits[depth]->peers) {
        if (is_seen[rank]) continue;
        is_seen[rank] = true;
        const std::optional<RankState>& answer = answers[rank];
        if (answer && answer->queue == own.queue) continue;
        if (depth == 0) missing.push_back(rank);
        if (!answer) {
          silent.push_back(rank);
          if (depth > 0) lines[rank] = "in no call, and keeps those waiting";
        } else if (answer->is_leaving) {
          has_exit = true;
        } else {
          lines[rank] = describe_waiting(*answer);
          if (queues.insert(answer->queue).second) waits.push_back(&*answer);
        }
      }
    }
  }

  /// The ranks that this rank's own operation needs, and that have not arrived.
  std::vector<int> missing;
  /// The ranks at the end of the chain, which have not answered the probe.
  std::vector<int> silent;
  /// For each rank in the chain, what it is doing. The other ranks' entries are empty.
  std::vector<std::string> lines;
  /// Some rank in the chain is exiting.
  bool has_exit = false;
};

std::string describe_wait(const RankState& own, Seconds waited, const WaitChain& chain,
                          const HostMap& host_map, std::string_view cause) {
  const std::string lines = host_map.fold(chain.lines);
  std::string whom = own.is_own_peer ? "" : ", though every rank has arrived";
  if (!chain.missing.empty()) whom = " for " + host_map.describe(chain.missing);
  const std::string who = own.is_leaving ? with_own_name(own.activity + ", and")
                                         : fmt::format("{} ({})", own.activity, own.place);
  return fmt::format("{} has waited {:.0f} s{}{}{}{}", who, waited.count(), whom, cause,
                     lines.empty() ? "" : "\n  ", lines);
}

}  // namespace

std::string RankState::encode() const {
  // A probe's answer must be short. A list of more peers is sent empty, which means all ranks, so
  // that the rank at the end of a chain of waits is still among those named.
  constexpr std::size_t max_peers = 128;
  const auto listed = std::span(peers).first(peers.size() <= max_peers ? peers.size() : 0);
  std::string bytes =
      fmt::format("{} {} {:d} {:d} {:d} {} {} ", queue, sequence, is_leaving, is_optional,
                  has_logged, static_cast<int>(failure_kind), listed.size());
  for (const int peer : listed) bytes += fmt::format("{} ", peer);
  return fmt::format("{}{} {}{} {}{} {}{}", bytes, activity.size(), activity, place.size(), place,
                     shared_error.size(), shared_error, failure);
}

RankState RankState::decode(std::string_view bytes) {
  RankState state{.queue = take_number(bytes), .sequence = take_number(bytes)};
  state.is_leaving = take_number(bytes) == 1;
  state.is_optional = take_number(bytes) == 1;
  state.has_logged = take_number(bytes) == 1;
  state.failure_kind = static_cast<ErrorKind>(take_number(bytes));
  for (std::size_t left = take_number(bytes); left > 0 && !bytes.empty(); --left)
    state.peers.push_back(static_cast<int>(take_number(bytes)));
  state.activity = take_text(bytes);
  state.place = take_text(bytes);
  state.shared_error = take_text(bytes);
  state.failure = bytes;
  return state;
}

std::string Fault::encode() const {
  return fmt::format("{} {:d} {}", static_cast<int>(kind), is_interruption, message);
}

Fault Fault::decode(std::string_view bytes) {
  const auto kind = static_cast<ErrorKind>(take_number(bytes));
  const bool is_interruption = take_number(bytes) == 1;
  return {kind, std::string(bytes), is_interruption};
}

Fault diagnose_meeting(std::span<const RankState> ranks, const HostMap& host_map) {
  if (std::ranges::any_of(ranks, &RankState::is_optional)) return {};
  const auto leaving = std::ranges::count(ranks, true, &RankState::is_leaving);
  if (leaving > 0 && leaving < std::ssize(ranks)) {
    return departure(std::vector<std::optional<RankState>>(ranks.begin(), ranks.end()), host_map);
  }
  const auto failed =
      std::ranges::find_if(ranks, [](const RankState& rank) { return !rank.failure.empty(); });
  if (failed != ranks.end())
    return {failed->failure_kind, fold_each(ranks, host_map, &RankState::failure)};

  return {
      ErrorKind::mismatch,
      fmt::format(
          "ranks made different calls as collective {}\n  {}\n  All ranks must make "
          "the same calls in the same order. To make one sum on different lines, give it one name.",
          ranks.front().sequence, fold_each(ranks, host_map, &RankState::activity))};
}

std::string describe_stall(const RankState& own, Seconds waited, Answers answers,
                           const HostMap& host_map) {
  return describe_wait(own, waited, WaitChain(own, answers), host_map, "");
}

Fault diagnose_stall(const RankState& own, Seconds waited, Answers answers,
                     const HostMap& host_map) {
  const WaitChain chain(own, answers);
  if (!own.mpi_error.empty()) {
    return {ErrorKind::system,
            with_own_name(
                fmt::format("MPI failed in {} ({}): {}{}", own.activity, own.place, own.mpi_error,
                            chain.silent.empty()
                                ? ""
                                : ". There is no answer from " + host_map.describe(chain.silent)))};
  }
  if (own.is_leaving || chain.has_exit) return departure(answers, host_map);
  std::string cause =
      ". Such a rank is stuck, stopped, dead or cut off. If it is only slow, raise "
      "collective_timeout";
  if (own.is_own_peer) {
    cause = ". The rank waits for itself: start its send or its receive with the async form";
  } else if (chain.missing.empty()) {
    cause = ". Some hosts cannot reach each other: run distinit doctor under the same launcher";
  } else if (chain.silent.empty()) {
    cause =
        ". The ranks wait for each other: make these calls in one order, or use their async forms";
  } else if (chain.silent != chain.missing) {
    cause = ". The wait leads to " + host_map.describe(chain.silent) + cause;
  }
  return {ErrorKind::timeout, "timed out: " + describe_wait(own, waited, chain, host_map, cause)};
}

}  // namespace distinit::detail
