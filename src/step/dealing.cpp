#include "step/dealing.hpp"

#include <distinit/sum.hpp>

#include "support/fail.hpp"

namespace distinit::detail {

Dealing::Dealing(const Group& group, int micro_batches, std::optional<int> max_ranks)
    : ranks_(group.size()),
      micro_batches_(micro_batches),
      leaves_(std::min(micro_batches, max_ranks.value_or(micro_batches))) {
  if (max_ranks && *max_ranks < 1) fail_input("max_ranks cannot be {}; use 1 or more", *max_ranks);
  const LeafRange own = leaves_of(group, leaves_);
  own_leaves_ = {*own.begin(), *own.end()};
}

}  // namespace distinit::detail
