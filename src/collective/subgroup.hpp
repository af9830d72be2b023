#pragma once

#include <distinit/group.hpp>
#include <span>
#include <string>

namespace distinit::detail {

/// The group of these ranks of `parent`, in this order. Unlike `split`, only they call it. It uses
/// the messages between the first of them and the others.
[[nodiscard]] Group subgroup(const Group& parent, std::span<const int> ranks,
                             const std::string& name);

}  // namespace distinit::detail
