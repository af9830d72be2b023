#pragma once

#include <functional>
#include <string_view>

namespace distinit {

enum class LogLevel { debug, info, warn, error, off };

using LogHandler = std::function<void(LogLevel level, std::string_view message)>;

/// Sends this rank's messages to `handler` instead of stderr; an empty handler restores stderr.
/// Call it before `dist_init()` to see start-up. At the start-up deadline another thread calls it.
void set_log_handler(LogHandler handler);

/// Adds a message of your own to this rank's log, if `log_level` lets it through.
void log(LogLevel level, std::string_view message);

}  // namespace distinit
