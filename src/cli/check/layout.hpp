#pragma once

#include <string>
#include <string_view>
#include <vector>

// What users type to say where `check` runs. Each parser throws an input error.

namespace distinit::cli {

struct Layout {
  std::vector<int> ranks_by_host;

  [[nodiscard]] int ranks() const;
  [[nodiscard]] int hosts() const { return static_cast<int>(ranks_by_host.size()); }
  /// Such as "2+1".
  [[nodiscard]] std::string text() const;
};

/// Such as "1,2,2+1".
[[nodiscard]] std::vector<Layout> parse_layouts(std::string_view text);

}  // namespace distinit::cli
