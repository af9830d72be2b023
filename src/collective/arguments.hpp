#pragma once

#include <fmt/format.h>

#include <distinit/detail/core.hpp>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "collective/call.hpp"

// Checks of arguments that several operations share. A problem is an empty text if all is well.

namespace distinit::detail {

/// For a call's arguments.
[[nodiscard]] inline std::string describe_rows(const Values& values) {
  return values.row == 1 ? "" : fmt::format("in rows of {}", values.row);
}

/// `role` is such as "the root".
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

/// The call of an operation that joins rows into a result, and its texts.
class JoiningCall {
 public:
  /// `problem` is one that the caller has found.
  JoiningCall(std::string_view kind, Label label, const Values& values, const Result& result,
              std::string problem = "")
      : arguments_(describe_rows(values)),
        failure_(problem.empty() ? overlap_problem(kind, values, result) : std::move(problem)),
        // It has no count, since ranks may differ in that.
        call_{.kind = kind,
              .label = label,
              .dtype = values.dtype,
              .elements = std::nullopt,
              .arguments = arguments_,
              .failure = failure_} {}
  JoiningCall(const JoiningCall&) = delete;
  JoiningCall& operator=(const JoiningCall&) = delete;

  [[nodiscard]] const Call& get() const { return call_; }

 private:
  std::string arguments_;
  std::string failure_;
  Call call_;
};

}  // namespace distinit::detail
