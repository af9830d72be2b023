#include "trace/traced_step.hpp"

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
    }
    for (std::size_t role = 0; role < role_prefixes.size(); ++role) {
      if (record.name.starts_with(role_prefixes[role]))
        rank.by_role[role].push_back({record.name, members.digest, members.sketch});
    }
  }
  return ranks;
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
