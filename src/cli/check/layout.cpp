#include "cli/check/layout.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "launch/hosts.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
int Layout::ranks() const { return std::accumulate(ranks_by_host.begin(), ranks_by_host.end(), 0); }

std::string Layout::text() const { return fmt::format("{}", fmt::join(ranks_by_host, "+")); }

std::vector<Layout> parse_layouts(std::string_view text) {
  std::vector<Layout> layouts;
  for (const std::string_view item : detail::split(text, ',')) {
    Layout& layout = layouts.emplace_back();
    int total = 0;
    for (const std::string_view part : detail::split(item, '+')) {
      const int ranks = detail::parse_number<int>(detail::trimmed(part)).value_or(0);
      if (ranks < 1 || ranks > max_job_ranks - total) {
        detail::fail_input(
            "--layouts: {} is not a valid layout. Give from 1 to {} ranks, with a + between hosts, "
            "as in 1,2,2+1",
            detail::in_quotes(item), max_job_ranks);
      }
      total += ranks;
      layout.ranks_by_host.push_back(ranks);
    }
  }
  return layouts;
}

}  // namespace distinit::cli
