#include "gradients/executor.hpp"

#include <fmt/format.h>

#include <distinit/sum.hpp>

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

}  // namespace distinit::detail
