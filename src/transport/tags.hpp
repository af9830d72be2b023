#pragma once

// All groups share one communicator, so making or dropping one costs MPI nothing more. Each rank
// gives each of its groups a range of tags, and its peers send to it within that range.

namespace distinit::detail::tags {

inline constexpr int range_width = 32;

/// These are not within a range. Nobody sends with the last.
inline constexpr int control = 0;
inline constexpr int survey = 2 * range_width;
inline constexpr int handover = 3 * range_width;
inline constexpr int unused = range_width;

/// Offsets within a range. The world's range is the first, and every release opens its calls with
/// the same tag.
inline constexpr int opening = 1;
inline constexpr int first_data = 2;
inline constexpr int send_header = 29;
inline constexpr int receive_header = 30;
inline constexpr int point_to_point = 31;

}  // namespace distinit::detail::tags
