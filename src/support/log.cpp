// Sends log messages to the program's handler, or to stderr if it has none or if that throws.

#include "support/log.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <string>

#include "support/fail.hpp"
#include "support/immortal.hpp"

namespace distinit {
namespace {

std::atomic<LogLevel> log_threshold = LogLevel::warn;

detail::Guarded<LogHandler>& log_handler() {
  return detail::immortal<detail::Guarded<LogHandler>>();
}

detail::Guarded<LogHandler>& alert_handler() {
  struct Alerts;
  return detail::immortal<detail::Guarded<LogHandler>, Alerts>();
}

std::string_view tag_of(LogLevel level) {
  if (level == LogLevel::error) return "error: ";
  return level == LogLevel::warn ? "warning: " : "";
}

void write_to_stderr(LogLevel level, std::string_view message) {
  // A single write keeps the lines of different ranks from interleaving.
  const std::string line = fmt::format("distinit: {}{}\n", tag_of(level), message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void deliver(LogLevel level, std::string_view message,
             const LogHandler& handler = log_handler().load()) {
  if (handler) {
    try {
      handler(level, message);
      return;
    } catch (...) {  // NOLINT(bugprone-empty-catch): unwinding would strand the other ranks.
    }
  }
  write_to_stderr(level, message);
}

}  // namespace

void set_log_handler(LogHandler handler) { log_handler().store(std::move(handler)); }

void log(LogLevel level, std::string_view message) {
  detail::log_verbatim(level, detail::with_own_name(message));
}

void detail::set_log_level(LogLevel level) { log_threshold = level; }

bool detail::is_logged(LogLevel level) { return level != LogLevel::off && level >= log_threshold; }

void detail::warn_on_stderr(std::string_view message) {
  if (is_logged(LogLevel::warn)) write_to_stderr(LogLevel::warn, message);
}

bool detail::has_log_handler() { return static_cast<bool>(log_handler().load()); }

void detail::log_verbatim(LogLevel level, std::string_view message) {
  if (is_logged(level)) deliver(level, message);
}

void detail::set_alert_handler(LogHandler handler) { alert_handler().store(std::move(handler)); }

void detail::log_alert(std::string_view message) {
  if (!is_logged(LogLevel::warn)) return;
  const LogHandler handler = alert_handler().load();
  deliver(LogLevel::warn, message, handler ? handler : log_handler().load());
}

void detail::log_notice(std::string_view message) {
  if (is_logged(LogLevel::warn)) deliver(LogLevel::info, message);
}

}  // namespace distinit
