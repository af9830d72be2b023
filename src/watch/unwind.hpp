#pragma once

#include <cstdint>
#include <vector>

#include "facts/shared_library.hpp"
#include "watch/capture.hpp"

namespace distinit::detail {

/// Follows a captured stack to its callers with elfutils' `libdw`. Returns an address within each
/// running instruction, innermost first. `session` is a `Dwfl` that lists this process's libraries;
/// if it is null, only the innermost address is known.
[[nodiscard]] std::vector<std::uint64_t> unwind(const Capture& capture, const SharedLibrary& libdw,
                                                void* session);

}  // namespace distinit::detail
