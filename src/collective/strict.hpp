#pragma once

#include <distinit/detail/strict.hpp>
#include <distinit/error.hpp>
#include <string_view>

namespace distinit::detail {

/// `refuse_if_strict` for an error of another kind than `input`.
void refuse_if_strict(const Group& group, ErrorKind kind, std::string_view topic,
                      std::string_view message, FoundBy found_by);

}  // namespace distinit::detail
