#pragma once

#include <distinit/group.hpp>
#include <span>
#include <string>

namespace distinit::detail {

/// Creates the group of these `ranks` of `parent`, in this order. Unlike with `split`, only those
/// ranks make the call. It sends point-to-point messages on `parent`, between the first of them and
/// the others. The back end for `torch.distributed` makes PyTorch's groups with it.
[[nodiscard]] Group subgroup(const Group& parent, std::span<const int> ranks,
                             const std::string& name);

}  // namespace distinit::detail
