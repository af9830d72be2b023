#pragma once

#include <string_view>

// How ranks tell `distinit run --max-restarts` what happens to their job. An event is one line on
// stderr, which every launcher carries from every host. `run` takes those lines out of the output.

namespace distinit::detail {

/// Ranks write events only if this variable is set.
inline constexpr const char* events_variable = "DISTINIT_REPORT_EVENTS";
/// An event is this mark, its kind, a blank, its text and a line break.
inline constexpr std::string_view event_mark = "\036distinit-event ";
inline constexpr std::size_t longest_event_text = 400;

namespace event {
/// A rank has joined the job. The text is its number and its host's name.
inline constexpr std::string_view joined = "joined";
/// A training step begins. The text is its number.
inline constexpr std::string_view step = "step";
/// A rank exits because of an error, which is the text.
inline constexpr std::string_view failed = "failed";
/// A rank exits without the others, so the launcher must now end the job.
inline constexpr std::string_view broken = "broken";
/// A rank computes wrongly. The text is its number and the UUID of its GPU, if it has one.
inline constexpr std::string_view faulty = "faulty";
}  // namespace event

/// Of a text with several lines it keeps the first, or the exception of a Python traceback.
void report_event(std::string_view kind, std::string_view text = "");

}  // namespace distinit::detail
