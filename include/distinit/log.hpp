#pragma once

#include <functional>
#include <string_view>

namespace distinit {

/// The severity of a message, and the lowest one that is logged.
enum class LogLevel { debug, info, warn, error, off };

using LogHandler = std::function<void(LogLevel level, std::string_view message)>;

/// Sends this rank's messages to `handler` instead of stderr. An empty handler restores stderr.
/// Call this before `dist_init()` to receive the messages of start-up too. distinit's own threads
/// may call the handler, so the handler must not wait for a thread that is in a distinit call.
void set_log_handler(LogHandler handler);

/// Adds a message of your own to this rank's log, if `log_level` lets it through.
void log(LogLevel level, std::string_view message);

}  // namespace distinit
