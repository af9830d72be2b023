#pragma once

// The MPI tags of distinit's messages. All groups share one communicator for them, so only the tags
// keep groups apart. Each rank gives each of its groups a range of tags, and its peers send to it
// within that range.

namespace distinit::detail::tags {

inline constexpr int range_width = 32;

/// Tags that belong to no group. They are multiples of `range_width`, since no group uses offset 0.
/// `control` is the stall detector's, `survey` is src/watch's, and `handover` is src/audit's.
/// Nothing is sent with `unused`, so a probe for it only makes MPI progress.
inline constexpr int control = 0;
inline constexpr int survey = 2 * range_width;
inline constexpr int handover = 3 * range_width;
inline constexpr int unused = range_width;

/// Offsets within a group's range. A collective opens with `opening`, and moves its data with the
/// tags from `first_data` on. The last three serve `send` and `receive`.
inline constexpr int opening = 1;
inline constexpr int first_data = 2;
inline constexpr int send_header = 29;
inline constexpr int receive_header = 30;
inline constexpr int point_to_point = 31;

}  // namespace distinit::detail::tags
