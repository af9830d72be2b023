#include "support/job_events.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <span>

#include "support/environment.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The first line of `text`. Of a Python traceback, it is the line that names the exception.
std::string_view summary_of(std::string_view text) {
  if (const auto start = text.rfind("Traceback (most recent"); start != std::string_view::npos) {
    // The frames are indented.
    const std::vector<std::string_view> lines = split(text.substr(start), '\n');
    for (const std::string_view line : std::span(lines).subspan(1)) {
      if (!line.empty() && line.front() != ' ') return line;
    }
  }
  return text.substr(0, text.find('\n'));
}

}  // namespace

void report_event(std::string_view kind, std::string_view text) {
  static const bool is_wanted = variable(read_environment(), events_variable).has_value();
  if (!is_wanted) return;
  text = summary_of(trimmed(text));
  // A single write keeps it in one piece, and takes no lock that a stuck thread may hold.
  const std::string line =
      fmt::format("{}{} {}\n", event_mark, kind, text.substr(0, longest_event_text));
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace distinit::detail
