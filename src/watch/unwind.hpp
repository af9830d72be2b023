#pragma once

#include <cstdint>
#include <vector>

#include "facts/shared_library.hpp"
#include "watch/capture.hpp"

namespace distinit::detail {

/// Unwinds a captured stack with elfutils' `libdw`, for the stack trace of a stuck rank. Returns a
/// code address for each frame, innermost first. `session` is a `Dwfl` that lists this process's
/// libraries. If it is null, only the innermost address is returned.
[[nodiscard]] std::vector<std::uint64_t> unwind(const Capture& capture, const SharedLibrary& libdw,
                                                void* session);

}  // namespace distinit::detail
