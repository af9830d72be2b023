#include "launch/job_report.hpp"

#include <utility>

#include "support/job_events.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// The first word of `text`, and what follows it.
std::pair<std::string_view, std::string_view> split_off_word(std::string_view text) {
  const std::size_t blank = text.find(' ');
  return {text.substr(0, blank), blank == std::string_view::npos ? "" : text.substr(blank + 1)};
}

}  // namespace

std::string JobReport::filter(std::string_view piece) {
  using detail::event_mark;
  const std::string text = std::exchange(held_, "") + std::string(piece);
  std::string output;
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t start = std::min(rest.find(event_mark.front()), rest.size());
    output += rest.substr(0, start);
    rest.remove_prefix(start);
    if (rest.empty()) break;
    const std::size_t end = rest.find('\n');
    const bool may_be_event = event_mark.starts_with(rest.substr(0, event_mark.size())) &&
                              std::min(end, rest.size()) < 2 * detail::longest_event_text;
    if (!may_be_event) {
      output += rest.front();
      rest.remove_prefix(1);
    } else if (end == std::string_view::npos) {
      held_ = rest;
      break;
    } else {
      record(rest.substr(event_mark.size(), end - event_mark.size()));
      rest.remove_prefix(end + 1);
    }
  }
  return output;
}

std::string JobReport::flush() { return std::exchange(held_, ""); }

void JobReport::record(std::string_view line) {
  const auto [kind, text] = split_off_word(line);
  const auto [first_word, rest] = split_off_word(text);
  const auto rank = detail::parse_number<int>(first_word);
  if (kind == detail::event::joined && rank) {
    host_of_rank[*rank] = rest;
  } else if (kind == detail::event::step) {
    last_step = detail::parse_number<std::int64_t>(text);
    if (!first_step) first_step = last_step;
  } else if (kind == detail::event::failed) {
    // The other ranks quote the error of the rank that has failed, and may report before it does.
    if (error.empty() || (!text.empty() && error.ends_with(text))) error = text;
  } else if (kind == detail::event::broken) {
    is_broken = true;
  } else if (kind == detail::event::faulty) {
    faulty_rank = rank;
    faulty_gpu = rest;
  }
}

}  // namespace distinit::cli
