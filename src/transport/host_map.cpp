#include "transport/host_map.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "support/text.hpp"

namespace distinit::detail {

std::vector<int> HostMap::on_host_of(int rank) const {
  std::vector<int> neighbours;
  for (int other = 0; other < size(); ++other) {
    if (host_of[other] == host_of[rank]) neighbours.push_back(other);
  }
  return neighbours;
}

HostMap HostMap::subset(std::span<const int> ranks) const {
  HostMap part;
  std::map<int, int> new_hosts;
  for (const int rank : ranks) {
    const auto [host, is_new] = new_hosts.emplace(host_of[rank], new_hosts.size());
    if (is_new) part.host_names.push_back(host_names[host_of[rank]]);
    part.host_of.push_back(host->second);
    part.job_ranks.push_back(job_rank(rank));
  }
  return part;
}

std::string HostMap::describe(std::span<const int> ranks) const {
  constexpr std::size_t most_hosts = 4;
  constexpr std::size_t most_list_characters = 200;
  std::set<int> hosts;
  for (const int rank : ranks) hosts.insert(host_of[rank]);
  std::vector<std::string> names;
  for (const int host : hosts) {
    const bool is_last_shown = names.size() + 1 == most_hosts && hosts.size() > most_hosts;
    names.push_back(is_last_shown ? fmt::format("{} more hosts", hosts.size() - names.size())
                                  : host_names[host]);
    if (is_last_shown) break;
  }

  std::vector<int> in_job(ranks.size());
  std::ranges::transform(ranks, in_job.begin(), [this](int rank) { return job_rank(rank); });
  std::ranges::sort(in_job);
  std::string list = format_ranges(in_job);
  if (list.size() > most_list_characters) {
    list = fmt::format("{},... ({} in all)", list.substr(0, list.rfind(',', most_list_characters)),
                       ranks.size());
  }
  return fmt::format("{} {} ({})", ranks.size() == 1 ? "rank" : "ranks", list,
                     fmt::join(names, ", "));
}

std::string HostMap::fold(std::span<const std::string> by_rank) const {
  constexpr std::size_t most_lines = 8;
  std::map<std::string_view, std::vector<int>> ranks_by_message;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (!by_rank[rank].empty()) ranks_by_message[by_rank[rank]].push_back(rank);
  }
  std::vector<const std::vector<int>*> rank_sets;
  rank_sets.reserve(ranks_by_message.size());
  for (const auto& [message, ranks] : ranks_by_message) rank_sets.push_back(&ranks);
  std::ranges::sort(rank_sets, {},
                    [](const auto* ranks) { return std::pair(ranks->size(), ranks->front()); });

  std::vector<std::string> lines;
  for (const auto* ranks : std::span(rank_sets).first(std::min(rank_sets.size(), most_lines))) {
    lines.push_back(fmt::format("{}: {}", describe(*ranks), by_rank[ranks->front()]));
  }
  if (rank_sets.size() > most_lines)
    lines.push_back(fmt::format("and {} more", rank_sets.size() - most_lines));
  return fmt::to_string(fmt::join(lines, "\n  "));
}

}  // namespace distinit::detail
