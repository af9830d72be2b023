#include "cli/check/layout.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <distinit/log.hpp>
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

bool is_ipv6_address(std::string_view word) {
  word.remove_prefix(word.find('@') + 1);
  if (word.starts_with('[')) word = word.substr(1, word.find(']') - 1);
  in6_addr address{};
  return word.find("::") != std::string_view::npos ||
         inet_pton(AF_INET6, std::string(word.substr(0, word.find('%'))).c_str(), &address) == 1;
}

/// The names in such as ":4", " slots = 4 port=22" or ":4:ifhn=a", each with its "=", and any bare
/// words after them. Nothing if a bare word comes first, since that is likely a second host.
std::optional<std::vector<std::string>> settings_after_host(std::string_view rest) {
  const auto take_word = [&](std::string_view ends) {
    const std::string_view word = rest.substr(0, rest.find_first_of(ends));
    rest.remove_prefix(word.size());
    return word;
  };
  const auto skip = [&](std::string_view characters) {
    rest.remove_prefix(std::min(rest.find_first_not_of(characters), rest.size()));
  };
  std::vector<std::string> names;
  const bool may_be_count = rest.starts_with(':');
  for (bool is_first = true; skip(" \t:"), !rest.empty(); is_first = false) {
    const std::string_view name = take_word(" \t:=");
    if (is_first && may_be_count && detail::parse_number<int>(name)) continue;
    skip(" \t");
    const bool has_value = rest.starts_with('=');
    if (name.empty() || (is_first && !has_value)) return std::nullopt;
    names.push_back(detail::lower_case(name) + (has_value ? "=" : ""));
    if (!has_value) continue;
    skip("= \t");
    take_word(" \t");
  }
  return names;
}

/// `place` says where the line is. Only the name reaches the launcher, so whatever else a line says
/// about its host must not be dropped silently.
std::string_view host_in_line(std::string_view line, const std::string& place) {
  constexpr auto about_slots = std::to_array<std::string_view>({"slot", "count", "cpu"});
  const std::string_view first_word = line.substr(0, line.find_first_of(" \t"));
  if (is_ipv6_address(first_word.substr(0, first_word.find('=')))) {
    detail::fail_input(
        "{} has the IPv6 address {}, which a launcher's list of hosts cannot hold; give the host's "
        "name",
        place, detail::in_quotes(first_word));
  }
  const std::string_view host = first_word.substr(0, first_word.find(':'));
  const auto settings = settings_after_host(line.substr(host.size()));
  if (!is_host_name(host) || !settings) {
    detail::fail_input("{} is {}; give one host a line, as 'node1', 'node1:4' or 'node1 slots=4'",
                       place, detail::in_quotes(line));
  }
  for (const std::string& name : *settings) {
    if (name == "port=" || name.starts_with("user")) {
      detail::fail_input(
          "{} sets {}, which check cannot pass on to the launcher; set {} for {} in ~/.ssh/config "
          "instead",
          place, detail::in_quotes(name), name == "port=" ? "Port" : "User", host);
    }
    if (std::ranges::none_of(about_slots,
                             [&](auto word) { return name.find(word) != std::string::npos; })) {
      log(LogLevel::warn,
          fmt::format("{} sets {}, which is ignored; check passes on only the host's name", place,
                      detail::in_quotes(name)));
    }
  }
  return host;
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
      if (ranks < 1 || ranks > Layout::max_ranks - total) {
        detail::fail_input(
            "--layouts: {} is not a valid layout. Give from 1 to {} ranks, with a + between hosts, "
            "as in 1,2,2+1",
            detail::in_quotes(item), Layout::max_ranks);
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
    const std::string_view host = host_in_line(
        line, fmt::format("line {} of the host file {}", number, detail::in_quotes(name)));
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
