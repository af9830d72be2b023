#include "cli/check/layout.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

bool is_host_name(std::string_view word) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789._-@";
  constexpr std::size_t longest = 320;
  return !word.empty() && word.size() <= longest && !word.starts_with('-') &&
         detail::lower_case(word).find_first_not_of(allowed) == std::string::npos;
}

/// Whether `rest` can follow a host's name: nothing, ":4", or "slots=4" and the like.
bool is_host_suffix(std::string_view rest) {
  if (rest.starts_with(':'))
    return detail::parse_number<int>(detail::split(rest, ':')[1]).has_value() ||
           rest.find('=') != std::string_view::npos;
  return rest.empty() || rest.find('=') != std::string_view::npos;
}

}  // namespace

int Layout::ranks() const { return std::accumulate(ranks_by_host.begin(), ranks_by_host.end(), 0); }

std::string Layout::text() const { return fmt::format("{}", fmt::join(ranks_by_host, "+")); }

std::vector<Layout> parse_layouts(std::string_view text) {
  std::vector<Layout> layouts;
  for (const std::string_view item : detail::split(text, ',')) {
    Layout& layout = layouts.emplace_back();
    int total = 0;
    for (const std::string_view part : detail::split(item, '+')) {
      const int ranks = detail::parse_number<int>(detail::trimmed(part)).value_or(0);
      if (ranks < 1 || ranks > Layout::most_ranks - total) {
        detail::fail_input(
            "--layouts: {} is no layout. Give from 1 to {} ranks, with a + between hosts, as in "
            "1,2,2+1",
            detail::in_quotes(item), Layout::most_ranks);
      }
      total += ranks;
      layout.ranks_by_host.push_back(ranks);
    }
  }
  return layouts;
}

std::vector<std::string> parse_hostfile(std::string_view text, std::string_view name) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    detail::fail_input("the host file {} was saved as UTF-16; save it as UTF-8",
                       detail::in_quotes(name));
  }
  std::string lines(text);
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');

  std::vector<std::string> hosts;
  std::set<std::string> seen;
  std::size_t number = 0;
  for (const std::string_view whole : detail::split(lines, '\n')) {
    ++number;
    const std::string_view line = detail::trimmed(whole.substr(0, whole.find('#')));
    if (line.empty()) continue;
    const std::string_view host = line.substr(0, line.find_first_of(" \t:"));
    if (!is_host_name(host) || !is_host_suffix(line.substr(host.size()))) {
      detail::fail_input(
          "line {} of the host file {} is {}; give one host a line, as 'node1', 'node1:4' or "
          "'node1 slots=4'",
          number, detail::in_quotes(name), detail::in_quotes(line));
    }
    if (seen.insert(detail::lower_case(host)).second) hosts.emplace_back(host);
  }
  if (hosts.empty()) detail::fail_input("the host file {} names no host", detail::in_quotes(name));
  return hosts;
}

std::vector<std::string> split_command(std::string_view text) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && detail::trimmed(text.substr(i, 1)).empty()) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    const bool escapes = c == '\\' && quote != '\'' && i + 1 < text.size() &&
                         (quote == 0 || text[i + 1] == '"' || text[i + 1] == '\\');
    if (escapes) {
      words.back() += text[++i];
    } else if (quote == 0 && (c == '"' || c == '\'')) {
      quote = c;
    } else if (quote != 0 && c == quote) {
      quote = 0;
    } else {
      words.back() += c;
    }
  }
  if (quote != 0)
    detail::fail_input("--launcher: {} lacks a closing {}", detail::in_quotes(text), quote);
  return words;
}

}  // namespace distinit::cli
