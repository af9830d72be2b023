#pragma once

#include <string>
#include <string_view>
#include <vector>

// What users type to say where `check` runs. Each parser throws an input error.

namespace distinit::cli {

struct Layout {
  static constexpr int max_ranks = 1'000'000;

  std::vector<int> ranks_by_host;

  [[nodiscard]] int ranks() const;
  [[nodiscard]] int hosts() const { return static_cast<int>(ranks_by_host.size()); }
  /// Such as "2+1".
  [[nodiscard]] std::string text() const;
};

/// Such as "1,2,2+1".
[[nodiscard]] std::vector<Layout> parse_layouts(std::string_view text);

/// The different hosts of an Open MPI, MPICH or PBS host file, in order. Slot counts are ignored.
[[nodiscard]] std::vector<std::string> parse_hostfile(std::string_view text, std::string_view name);

/// Splits a command at blanks, with a shell's quotes and backslashes but none of its expansions.
[[nodiscard]] std::vector<std::string> split_command(std::string_view text);

}  // namespace distinit::cli
