#pragma once

#include <string>

namespace distinit::cli {

/// Decides whether `diff` was given two checkpoints or two traces. A path that looks like neither
/// is taken to be of the other path's kind, whose reader then says what is wrong with it.
///
/// Throws if one is a trace and the other a checkpoint, or if a folder holds neither.
[[nodiscard]] bool are_checkpoints(const std::string& first, const std::string& second);

}  // namespace distinit::cli
