#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "audit/divergence.hpp"
#include "audit/record.hpp"
#include "trace/origin.hpp"

// Parses single lines of a trace. docs/formats.md describes their members.

namespace distinit::cli {

using detail::Divergence;
using detail::Record;

/// The newest format that this release reads. Only the tracer of `check --torch` needs format 2.
inline constexpr int newest_trace_format = 2;

/// The first line of a trace, which describes the run.
struct TraceHeader {
  std::int64_t format = 0;
  /// The tracer wrote the trace, and not an audit.
  bool is_from_tracer = false;
  bool has_sketches = false;
  std::string seed{};
  int ranks = 0;
  std::string layout{};
  /// The number that Trainer and Lightning gave their first step. It was 0 before release 0.3.
  int adapters_count_from = 0;
  /// Such as "threads.intra_op": "2", or "1 or 2" if the ranks are not alike.
  std::map<std::string, std::string> settings{};

  /// One of the `settings`, or "unset".
  [[nodiscard]] std::string setting(const std::string& key) const;
};

/// What the tracer writes in place of a record's type, shape, fingerprint and statistics.
struct TracerMembers {
  std::uint64_t digest = 0;
  std::vector<double> sketch{};
  /// This is a rank's `step` line, which describes no tensor and has the two lists below.
  bool ends_step = false;
  std::vector<double> learning_rates{};
  std::vector<std::uint32_t> sample_digests{};

  friend bool operator==(const TracerMembers&, const TracerMembers&) = default;
};

/// A line that has a position in the trace.
struct TensorLine {
  std::int64_t call = 0;
  Record record{};
  std::optional<TracerMembers> tracer{};

  [[nodiscard]] bool ends_step() const { return tracer && tracer->ends_step; }

  friend bool operator==(const TensorLine&, const TensorLine&) = default;
};

struct EndLine {
  std::uint64_t records = 0;
};

struct BadLine {
  std::string reason;
};

using TraceLine = std::variant<BadLine, TraceHeader, TensorLine, Divergence, EndLine, Origin>;

/// Accepts any valid JSON spelling. If a header has a newer format, only `format` is read.
[[nodiscard]] TraceLine parse_trace_line(std::string_view text);

/// A fast path for a `tensor` line that is spelled exactly as distinit writes it. Returns false for
/// any other text. A general JSON parser would take most of a comparison's time.
[[nodiscard]] bool parse_tensor_line_as_written(std::string_view text, TensorLine& line);

}  // namespace distinit::cli
