#pragma once

#include <distinit/log.hpp>
#include <string_view>

namespace distinit::detail {

void set_log_level(LogLevel level);

[[nodiscard]] bool is_logged(LogLevel level);
[[nodiscard]] bool has_log_handler();

/// Logs a message that already names the ranks it is about.
void log_verbatim(LogLevel level, std::string_view message);

/// Passes by the handler, which may need what a stuck rank holds, or what `main` has destroyed.
void warn_on_stderr(std::string_view message);

/// A warning that the job is stuck or losing work. It goes to the handler of `set_alert_handler` if
/// there is one. Python's usual handler would let a warning filter hide it.
void log_alert(std::string_view message);
void set_alert_handler(LogHandler handler);

/// Logs at `info`, but passes the default level too.
void log_notice(std::string_view message);

}  // namespace distinit::detail
