#include "gradients/executor.hpp"

#include <fmt/format.h>

#include <array>
#include <distinit/sum.hpp>

#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {

GradientSumInfo::GradientSumInfo(const Group& ranks, int leaf_count, bool wants_overlap, Label name)
    : group(ranks), leaves(leaf_count), overlap(wants_overlap) {
  const LeafRange range = leaves_of(group, leaves);
  own_leaves = {*range.begin(), *range.end()};
  label.assign(name);
}

Call GradientSumInfo::call(std::string_view arguments) const {
  return {.kind = "GradientSum",
          .label = label.get(),
          .same_site = true,
          .elements = std::nullopt,
          .arguments = arguments};
}

std::string GradientSumInfo::describe() const {
  return fmt::format("{} leaves of {} (layout #{:016x})", leaves,
                     counted(layout.size(), "gradient"), layout.hash());
}

Task GradientSumInfo::compare_layouts(Channel& channel, const Call& start, bool& are_equal) const {
  // If two ranks' hashes differ in a bit, the bitwise or changes either the hash or its complement.
  const std::uint64_t hash = mixed(layout.hash() + leaves);
  const std::array mine{hash, ~hash};
  std::array all = mine;
  co_await channel.open(start, std::as_writable_bytes(std::span(all)), combine_or);
  are_equal = all == mine;
}

}  // namespace distinit::detail
