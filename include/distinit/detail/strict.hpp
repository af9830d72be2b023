#pragma once

#include <distinit/error.hpp>
#include <distinit/group.hpp>
#include <string_view>

// Not part of the public API.

namespace distinit::detail {

/// Which ranks have found a problem. If all have, only the group's rank 0 logs it.
enum class FoundBy { this_rank, all_ranks };

/// Reports a result that is known to be wrong, or to depend on the layout of the ranks. It throws
/// `message` on the calling rank, and does not communicate. With `strict=off` it warns instead,
/// once for each `topic`.
void refuse_if_strict(const Group& group, std::string_view topic, std::string_view message,
                      FoundBy found_by = FoundBy::this_rank, ErrorKind kind = ErrorKind::input);

}  // namespace distinit::detail
