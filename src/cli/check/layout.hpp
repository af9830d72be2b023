#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace distinit::cli {

/// How many ranks a run of `check` has on each host.
struct Layout {
  std::vector<int> ranks_by_host;

  [[nodiscard]] int ranks() const;
  [[nodiscard]] int hosts() const { return static_cast<int>(ranks_by_host.size()); }
  /// Such as "2+1".
  [[nodiscard]] std::string text() const;
};

/// Parses a list such as "1,2,2+1". Throws an input error for a bad one.
[[nodiscard]] std::vector<Layout> parse_layouts(std::string_view text);

}  // namespace distinit::cli
