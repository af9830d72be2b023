#include "trace/traced_step.hpp"

#include <algorithm>
#include <unordered_map>

namespace distinit::cli {

TracedStep read_step(TraceReader& trace, std::int64_t step) {
  TracedStep ranks(trace.summary().header.ranks);
  for (; !trace.at_end() && trace.position().step == step; trace.advance()) {
    const Record& record = trace.record();
    const TracerMembers& members = *trace.line().tracer;
    RankStep& rank = ranks[record.rank];
    if (members.ends_step) {
      rank.has_stepped = true;
      rank.learning_rates = members.learning_rates;
      rank.sample_digests = members.sample_digests;
      continue;
    }
    const auto* const prefix = std::ranges::find_if(
        role_prefixes, [&](std::string_view start) { return record.name.starts_with(start); });
    if (prefix == role_prefixes.end()) trace.fail_damaged("its \"name\" has an unknown prefix");
    rank.by_role[prefix - role_prefixes.begin()].push_back(
        {record.name, members.digest, members.sketch});
  }
  return ranks;
}

std::vector<RankPair> paired_ranks(const TracedStep& expected, const TracedStep& found) {
  const bool same_ranks = expected.size() == found.size();
  std::vector<RankPair> pairs;
  pairs.reserve(expected.size() + found.size());
  for (int rank = 0; rank < std::ssize(found); ++rank)
    pairs.push_back({rank, expected[same_ranks ? rank : 0], found[rank]});
  for (int rank = 1; !same_ranks && rank < std::ssize(expected); ++rank)
    pairs.push_back({rank, expected[rank], found[0]});
  return pairs;
}

std::vector<TensorPair> paired_by_name(const TracedTensors& expected, const TracedTensors& found) {
  std::vector<TensorPair> pairs;
  std::unordered_map<std::string_view, std::size_t> index_of;
  for (const TracedTensor& tensor : expected) {
    index_of[tensor.name] = pairs.size();
    pairs.push_back({tensor.name, &tensor, nullptr});
  }
  for (const TracedTensor& tensor : found) {
    const auto [entry, is_new] = index_of.emplace(tensor.name, pairs.size());
    if (is_new) pairs.push_back({tensor.name, nullptr, nullptr});
    pairs[entry->second].found = &tensor;
  }
  return pairs;
}

}  // namespace distinit::cli
