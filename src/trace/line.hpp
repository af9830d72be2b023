#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "audit/divergence.hpp"
#include "audit/record.hpp"

namespace distinit::cli {

using detail::Divergence;
using detail::Record;

struct TraceHeader {
  std::int64_t format = 0;
  std::string seed{};
  int ranks = 0;
  std::string layout{};
  /// The number that Trainer and Lightning gave their first step. It was 0 before release 0.3.
  int adapters_count_from = 0;
  /// Such as "threads.intra_op": "2", or "1 or 2" if the ranks are not alike.
  std::map<std::string, std::string> settings{};
};

struct TensorLine {
  std::int64_t call = 0;
  Record record{};

  friend bool operator==(const TensorLine&, const TensorLine&) = default;
};

struct EndLine {
  std::uint64_t records = 0;
};

struct BadLine {
  std::string reason;
};

using TraceLine = std::variant<BadLine, TraceHeader, TensorLine, Divergence, EndLine>;

/// Any spelling of one line of a trace. Of a newer format's header, only `format` is read.
[[nodiscard]] TraceLine parse_trace_line(std::string_view text);

/// Reads a record that is spelled just as distinit writes it, and gives up on anything else.
/// Nearly all lines are such, and a general JSON parser would take most of a comparison's time.
[[nodiscard]] bool parse_tensor_line_as_written(std::string_view text, TensorLine& line);

}  // namespace distinit::cli
