#pragma once

#include <functional>
#include <string_view>

namespace distinit {

/// The severity of a message, and the lowest one that is logged.
enum class LogLevel { debug, info, warn, error, off };

using LogHandler = std::function<void(LogLevel level, std::string_view message)>;

/// Sends this rank's messages to `handler` instead of stderr; an empty handler restores stderr.
/// Call it before `dist_init()` to see start-up. Other threads may call it, at the start-up
/// deadline or for an operation in flight, so it must not wait for a thread that is in distinit.
void set_log_handler(LogHandler handler);

/// Adds a message of your own to this rank's log, if `log_level` lets it through.
void log(LogLevel level, std::string_view message);

}  // namespace distinit
