#pragma once

#include <fmt/format.h>

#include <distinit/detail/core.hpp>
#include <functional>
#include <string>
#include <string_view>

// Argument checks that several operations share. Each `_problem` function returns an error message,
// or an empty string if the argument is valid.

namespace distinit::detail {

/// The row size in words, for `Call::arguments`.
[[nodiscard]] inline std::string describe_rows(const Values& values) {
  return values.row == 1 ? "" : fmt::format("in rows of {}", values.row);
}

/// `kind` names the operation, and `role` the argument, such as "the root".
[[nodiscard]] inline std::string rank_problem(std::string_view kind, std::string_view role,
                                              int rank, int ranks) {
  if (rank >= 0 && rank < ranks) return "";
  return fmt::format("{}: {} cannot be {}; use a rank from 0 to {}", kind, role, rank, ranks - 1);
}

[[nodiscard]] inline std::string overlap_problem(std::string_view kind, const Values& values,
                                                 const Result& result) {
  const std::span<const std::byte> input = values.bytes();
  const std::less<const std::byte*> before;
  if (input.empty() || !before(input.data(), result.before.data() + result.before.size()) ||
      !before(result.before.data(), input.data() + input.size()))
    return "";
  return fmt::format("{}: the values lie within the result; pass another vector for it", kind);
}

}  // namespace distinit::detail
