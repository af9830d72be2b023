#include "launch/hosts.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <distinit/log.hpp>
#include <fstream>
#include <map>
#include <optional>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

bool is_host_name(std::string_view word) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789._-@";
  constexpr std::size_t max_length = 320;
  return !word.empty() && word.size() <= max_length && !word.starts_with('-') &&
         detail::lower_case(word).find_first_not_of(allowed) == std::string::npos;
}

bool is_ipv6_address(std::string_view word) {
  word.remove_prefix(word.find('@') + 1);
  if (word.starts_with('[')) word = word.substr(1, word.find(']') - 1);
  in6_addr address{};
  return word.find("::") != std::string_view::npos ||
         inet_pton(AF_INET6, std::string(word.substr(0, word.find('%'))).c_str(), &address) == 1;
}

bool is_auto(std::string_view slots) { return slots == "*" || detail::lower_case(slots) == "auto"; }

/// Open MPI has three words for slots.
bool names_slots(std::string_view name) {
  return name == "slots=" || name == "count=" || name == "cpu=";
}

/// Such as "max_slots=" or "cpu-max=".
bool names_max_slots(std::string name) {
  std::ranges::replace(name, '-', '_');
  if (name.starts_with("max_")) return names_slots(name.substr(4));
  return name.ends_with("_max=") && names_slots(name.substr(0, name.size() - 5) + "=");
}

int slot_count(std::string_view text, const std::string& place) {
  const int count = detail::parse_number<int>(text).value_or(-1);
  if (count < 0 || count > max_job_ranks) {
    detail::fail_input("{} gives {} slots; give a count up to {}", place, detail::in_quotes(text),
                       max_job_ranks);
  }
  return count;
}

/// A name with its "=" and its value, or a bare word.
using HostSetting = std::pair<std::string, std::string_view>;

/// Parses what follows a host's name, such as ":4", " slots = 4 port=22" or ":4:ifhn=a". Returns
/// nothing if a bare word comes first, since that is likely a second host.
std::optional<std::vector<HostSetting>> settings_after_host(std::string_view rest) {
  const auto take_word = [&](std::string_view ends) {
    const std::string_view word = rest.substr(0, rest.find_first_of(ends));
    rest.remove_prefix(word.size());
    return word;
  };
  const auto skip = [&](std::string_view characters) {
    rest.remove_prefix(std::min(rest.find_first_not_of(characters), rest.size()));
  };
  std::vector<HostSetting> settings;
  const bool may_be_count = rest.starts_with(':');
  for (bool is_first = true; skip(" \t:"), !rest.empty(); is_first = false) {
    const std::string_view name = take_word(" \t:=");
    if (is_first && may_be_count && (detail::parse_number<int>(name) || is_auto(name))) {
      settings.emplace_back("slots=", name);
      continue;
    }
    skip(" \t");
    const bool has_value = rest.starts_with('=');
    if (name.empty() || (is_first && !has_value)) return std::nullopt;
    settings.emplace_back(detail::lower_case(name) + (has_value ? "=" : ""), "");
    if (!has_value) continue;
    skip("= \t");
    settings.back().second = take_word(" \t");
  }
  return settings;
}

/// `place` says where the line is. Only the name and the slots reach the launcher, so whatever else
/// a line says about its host must not be dropped silently.
HostSlots host_in_line(std::string_view line, const std::string& place) {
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
  HostSlots found{std::string(host)};
  for (const auto& [name, value] : *settings) {
    if (names_slots(name)) {
      found.has_auto_slots = is_auto(value);
      found.slots = is_auto(value) ? std::nullopt : std::optional(slot_count(value, place));
    } else if (names_max_slots(name)) {
      // Open MPI takes 0 for no limit.
      if (value != "0") found.max_slots = slot_count(value, place);
    } else if (name == "port=" || name.starts_with("user")) {
      detail::fail_input(
          "{} sets {}, which distinit cannot pass on to the launcher; set {} for {} in "
          "~/.ssh/config instead",
          place, detail::in_quotes(name), name == "port=" ? "Port" : "User", host);
    } else {
      log(LogLevel::warn,
          fmt::format("{} sets {}, which is ignored; only the host's name, slots= and max_slots= "
                      "are read",
                      place, detail::in_quotes(name)));
    }
  }
  if (!found.slots) found.slots = found.max_slots;
  return found;
}

/// Lists each host once, and adds up the slots of a host that is named several times.
struct HostCollector {
  std::vector<HostSlots> in_order;
  std::map<std::string, std::size_t> index_by_name;

  void add(const HostSlots& host) {
    const auto [entry, is_new] =
        index_by_name.emplace(detail::lower_case(host.name), in_order.size());
    if (is_new) return in_order.push_back(host);
    HostSlots& all = in_order[entry->second];
    all.has_auto_slots = all.has_auto_slots || host.has_auto_slots;
    all.slots = std::min(max_job_ranks, all.slots.value_or(1) + host.slots.value_or(1));
    if (all.has_auto_slots) all.slots.reset();
    all.max_slots = all.max_slots && host.max_slots
                        ? std::optional(std::min(max_job_ranks, *all.max_slots + *host.max_slots))
                        : std::nullopt;
  }
};

}  // namespace

std::vector<HostSlots> parse_hostfile(std::string_view text, std::string_view name) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    detail::fail_input("the host file {} was saved as UTF-16; save it as UTF-8",
                       detail::in_quotes(name));
  }
  std::string lines(text);
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');

  HostCollector hosts;
  std::size_t line_number = 0;
  for (const std::string_view whole : detail::split(lines, '\n')) {
    ++line_number;
    const std::string_view line = detail::trimmed(whole.substr(0, whole.find('#')));
    if (line.empty()) continue;
    hosts.add(host_in_line(
        line, fmt::format("line {} of the host file {}", line_number, detail::in_quotes(name))));
  }
  if (hosts.in_order.empty())
    detail::fail_input("the host file {} names no host", detail::in_quotes(name));
  return hosts.in_order;
}

std::vector<HostSlots> read_hostfile(const std::string& path) {
  constexpr std::size_t max_file_bytes = std::size_t{16} << 20U;
  std::ifstream file(path, std::ios::binary);
  std::string text(max_file_bytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.eof()) {
    detail::fail_input("cannot read the host file {}: {}", detail::in_quotes(path),
                       file ? "it is larger than 16 MiB" : detail::system_message(errno));
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  return parse_hostfile(text, path);
}

std::vector<HostSlots> parse_host_list(std::string_view text) {
  HostCollector hosts;
  for (const std::string_view item : detail::split(text, ','))
    hosts.add(host_in_line(detail::trimmed(item), "an entry of -H"));
  return hosts.in_order;
}

void require_within_max_slots(const HostSlots& host) {
  if (!host.max_slots || host.slots <= host.max_slots) return;
  detail::fail_input("{} would get {} ranks, but has max_slots={}; ask for fewer, or raise that",
                     host.name, *host.slots, *host.max_slots);
}

std::string as_host_list(std::span<const HostSlots> hosts) {
  std::string list;
  for (const HostSlots& host : hosts)
    list += fmt::format("{}{}:{}", list.empty() ? "" : ",", host.name, *host.slots);
  return list;
}

}  // namespace distinit::cli
