#pragma once

#include <distinit/context.hpp>
#include <string_view>

namespace distinit::detail {

/// Checks that all ranks pass the same `value`. If they do not, all throw `problem`, followed by
/// each rank's value. This is an optional collective: it does nothing unless it is the next call of
/// every rank. So it can be added to a function that programs may call on some ranks only.
void require_same_value(const Group& group, std::string_view value, std::string_view name,
                        std::string_view problem);

}  // namespace distinit::detail
