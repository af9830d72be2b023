#pragma once

#include <distinit/context.hpp>
#include <string_view>

namespace distinit::detail {

/// Collective, but optional: unless all ranks make this call next, it does nothing. So it can be
/// added to a function that programs may call on some ranks only. If the ranks' values differ, all
/// throw `problem`, with what each has.
void require_same_value(const Group& group, std::string_view value, std::string_view name,
                        std::string_view problem);

}  // namespace distinit::detail
