#include "bootstrap/pmi_server.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

namespace distinit::detail {
namespace {

constexpr std::size_t longest_pmi_key = 64;
constexpr std::size_t longest_pmi_value = 1024;
constexpr std::size_t longest_host_name = 255;
/// MPICH stores a few KiB of addresses for each rank.
constexpr std::size_t most_bytes_stored_by_rank = 1 << 20;
/// A list of this many ranks fits into one line.
constexpr std::size_t most_ranks_listed = 400;

/// The length of the shortest prefix that gives all of `values` when it is repeated.
std::size_t period_of(std::span<const int> values) {
  std::size_t period = 1;
  while (period < values.size() && !std::equal(values.begin() + static_cast<std::ptrdiff_t>(period),
                                               values.end(), values.begin()))
    ++period;
  return std::min(period, values.size());
}

}  // namespace

std::string process_mapping(std::span<const std::string> machine_of_rank) {
  std::map<std::string_view, int> numbers;
  std::vector<int> nodes;
  for (const std::string& machine : machine_of_rank)
    nodes.push_back(numbers.emplace(machine, std::ssize(numbers)).first->second);
  // MPICH repeats the mapping until it covers all ranks. One machine keeps its whole count, from
  // which some versions take the number of local ranks.
  if (numbers.size() > 1) nodes.resize(period_of(nodes));

  // A block gives `ranks` consecutive ranks to each of `count` nodes, beginning with `first`.
  struct Block {
    int first, count, ranks;
  };
  std::vector<Block> blocks;
  for (auto run = nodes.begin(); run != nodes.end();) {
    const auto end = std::find_if(run, nodes.end(), [&](int node) { return node != *run; });
    const auto ranks = static_cast<int>(end - run);
    if (!blocks.empty() && blocks.back().ranks == ranks &&
        blocks.back().first + blocks.back().count == *run) {
      ++blocks.back().count;
    } else {
      blocks.push_back({*run, 1, ranks});
    }
    run = end;
  }
  std::string text = "(vector";
  for (const Block& block : blocks)
    text += fmt::format(",({},{},{})", block.first, block.count, block.ranks);
  return text + ")";
}

PmiServer::PmiServer(int size, std::string name) : size_(size), name_(std::move(name)) {}

void PmiServer::connect(Client client, std::string required_key) {
  required_keys_[client] = std::move(required_key);
  replies_.push_back({client, std::string(pmi_server_greeting)});
}

bool PmiServer::receive(Client client, std::string_view line) {
  const std::optional<PmiMessage> request = PmiMessage::parse(line);
  if (!request) return false;
  if (!has_joined(client)) return request->command() == "join" && join(client, *request);
  return stage_ != Stage::joining && serve(rank_of_.at(client), *request);
}

void PmiServer::disconnect(Client client) {
  required_keys_.erase(client);
  std::erase_if(replies_, [&](const Reply& reply) { return reply.client == client; });
  const auto joined = rank_of_.extract(client);
  if (!joined) return;
  const int rank = joined.mapped();
  members_.at(rank).client.reset();
  first_to_exit_ = first_to_exit_.value_or(rank);
  if (stage_ != Stage::ending || !in_barrier_.empty()) fail_for(rank);
}

void PmiServer::announce_missing() {
  if (stage_ != Stage::joining || announced_members_ == members_.size()) return;
  announced_members_ = members_.size();
  send_to_all(missing_line());
}

std::vector<PmiServer::Reply> PmiServer::take_replies() { return std::exchange(replies_, {}); }

bool PmiServer::join(Client client, const PmiMessage& request) {
  const auto refuse = [&](std::string_view reason) {
    replies_.push_back({client, fmt::format("cmd=refused reason={}", reason)});
    return false;
  };
  const std::string& key = required_keys_.at(client);
  const int rank = request.number("rank").value_or(-1);
  if (!key.empty() && request.text("key") != key) return refuse("key");
  // The client may belong to the next attempt of this job, so it should try again.
  if (is_over()) return false;
  if (request.number("size") != size_) return refuse(fmt::format("size size={}", size_));
  if (rank < 0 || rank >= size_ || members_.contains(rank)) return refuse("rank");

  members_[rank] = {.client = client,
                    .host = std::string(request.text("host").substr(0, longest_host_name)),
                    .machine = std::string(request.text("machine"))};
  rank_of_[client] = rank;
  if (std::ssize(members_) < size_) {
    replies_.push_back({client, missing_line()});
  } else {
    welcome_all();
  }
  return true;
}

void PmiServer::welcome_all() {
  std::vector<std::string> machines;
  machines.reserve(members_.size());
  for (const auto& [rank, member] : members_) machines.push_back(member.machine);
  // If the mapping is too long for MPICH, it compares the ranks' host names instead.
  if (std::string mapping = process_mapping(machines); mapping.size() < longest_pmi_value)
    store_["PMI_process_mapping"] = std::move(mapping);
  stage_ = Stage::running;
  send_to_all(
      fmt::format("cmd=welcome machines={}", std::set(machines.begin(), machines.end()).size()));
}

bool PmiServer::serve(int rank, const PmiMessage& request) {
  Member& member = members_.at(rank);
  const auto answer = [&](std::string_view text) {
    replies_.push_back({*member.client, fmt::format("cmd={}", text)});
    return true;
  };
  const std::string_view command = request.command();
  if (command == "init") return answer("response_to_init rc=0 pmi_version=1 pmi_subversion=1");
  if (command == "get_maxes") {
    return answer(fmt::format("maxes rc=0 kvsname_max=256 keylen_max={} vallen_max={}",
                              longest_pmi_key, longest_pmi_value));
  }
  if (command == "get_appnum") return answer("appnum rc=0 appnum=0");
  if (command == "get_universe_size")
    return answer(fmt::format("universe_size rc=0 size={}", size_));
  if (command == "get_my_kvsname") return answer("my_kvsname rc=0 kvsname=" + name_);
  if (command == "put")
    return answer(put(member, request) ? "put_result rc=0" : "put_result rc=-1 msg=too_large");
  if (command == "get") {
    const auto found = store_.find(request.text("key"));
    return answer(found == store_.end() ? "get_result rc=-1 msg=key_not_found"
                                        : "get_result rc=0 value=" + found->second);
  }
  if (command == "barrier_in") {
    enter_barrier(rank);
    return true;
  }
  if (command != "leave") return false;
  if (stage_ == Stage::running) {
    stage_ = Stage::ending;
    send_to_all("cmd=ending");
  }
  return true;
}

bool PmiServer::put(Member& member, const PmiMessage& request) {
  const std::string_view key = request.text("key");
  const std::string_view value = request.text("value");
  member.stored_bytes += longest_pmi_key + value.size();
  if (key.size() > longest_pmi_key || value.size() > longest_pmi_value ||
      member.stored_bytes > most_bytes_stored_by_rank) {
    return false;
  }
  store_[std::string(key)] = value;
  return true;
}

void PmiServer::enter_barrier(int rank) {
  if (first_to_exit_) return fail_for(*first_to_exit_);
  in_barrier_.insert(rank);
  if (std::ssize(in_barrier_) < size_) return;
  in_barrier_.clear();
  send_to_all("cmd=barrier_out rc=0");
}

void PmiServer::fail_for(int rank) {
  if (stage_ == Stage::failed) return;
  announce_missing();
  stage_ = Stage::failed;
  send_to_all(fmt::format("cmd=failed rank={} host={}", rank, members_.at(rank).host));
}

std::string PmiServer::missing_line() const {
  std::vector<int> missing;
  for (int rank = 0; rank < size_ && missing.size() < most_ranks_listed; ++rank) {
    if (!members_.contains(rank)) missing.push_back(rank);
  }
  return fmt::format("cmd=waiting missing={}", fmt::join(missing, ","));
}

void PmiServer::send_to_all(const std::string& line) {
  for (const auto& [rank, member] : std::views::reverse(members_)) {
    if (member.client) replies_.push_back({*member.client, line});
  }
}

}  // namespace distinit::detail
