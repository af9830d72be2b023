#pragma once

#include <distinit/context.hpp>
#include <span>
#include <string>

namespace distinit::detail {

/// The threads, hardware, libraries and variables that can change this rank's bits, as a JSON
/// object. Ranks with equal settings return the same text.
[[nodiscard]] std::string rank_setting(const Context& dist);

/// The first line of a trace, from every rank's `rank_setting`.
[[nodiscard]] std::string trace_header(const Context& dist, std::span<const std::string> settings);

}  // namespace distinit::detail
