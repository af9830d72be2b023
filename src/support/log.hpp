#pragma once

#include <distinit/log.hpp>
#include <string_view>

// The internal side of logging. A message goes to the program's log handler if it has set one, and
// otherwise to stderr. Unlike the public `log`, these functions do not add the rank's name.

namespace distinit::detail {

void set_log_level(LogLevel level);

[[nodiscard]] bool is_logged(LogLevel level);
[[nodiscard]] bool has_log_handler();

/// Logs a message that already names the ranks it is about.
void log_verbatim(LogLevel level, std::string_view message);

/// Bypasses the log handler, which may need a lock that a stuck thread holds, or objects that
/// `main` has destroyed.
void warn_on_stderr(std::string_view message);

/// Warns that the job is stuck or is losing work. The warning goes to the alert handler if there is
/// one. Python sets that handler, because a warning filter could hide an ordinary warning.
void log_alert(std::string_view message);
void set_alert_handler(LogHandler handler);

/// Logs at the level `info`, but is also shown at the default level, `warn`.
void log_notice(std::string_view message);

}  // namespace distinit::detail
