#include "support/job_events.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "support/environment.hpp"
#include "support/text.hpp"

namespace distinit::detail {

void report_event(std::string_view kind, std::string_view text) {
  static const bool is_wanted = variable(read_environment(), events_variable).has_value();
  if (!is_wanted) return;
  text = trimmed(text);
  const bool is_traceback = text.find("Traceback (most recent") != std::string_view::npos;
  text = is_traceback ? text.substr(text.rfind('\n') + 1) : text.substr(0, text.find('\n'));
  // A single write keeps it in one piece, and takes no lock that a stuck thread may hold.
  const std::string line =
      fmt::format("{}{} {}\n", event_mark, kind, text.substr(0, longest_event_text));
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace distinit::detail
