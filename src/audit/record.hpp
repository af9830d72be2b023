#pragma once

#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/fingerprint.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "audit/statistics.hpp"

namespace distinit::detail {

/// The version of the trace format that an audit writes.
inline constexpr int trace_format = 1;
inline constexpr std::string_view trace_file_name = "trace.jsonl";

inline constexpr std::size_t max_tensor_name = 4096;
inline constexpr std::size_t max_dimensions = 64;

/// What a trace keeps of one tensor.
struct Record {
  /// The leaf and the rank of a replicated tensor, which all ranks hold.
  static constexpr int everywhere = -1;

  std::int64_t step = 0;
  int leaf = everywhere;
  int rank = everywhere;
  std::string name{};
  DType dtype = DType::uint8;
  std::vector<std::int64_t> shape{};
  Fingerprint fingerprint{};
  Statistics statistics{};

  friend bool operator==(const Record&, const Record&) = default;
};

/// Such as "float32[2,3]".
[[nodiscard]] std::string describe_form(DType dtype, std::span<const std::int64_t> shape);

/// Such as "NaN or infinity at step 3 in 'loss' of leaf 2: 1 element, the first being element 0".
[[nodiscard]] std::string describe_non_finite(const Record& record);

/// The record's members in a trace line, from its leaf on. `TraceWriter` supplies the rest.
[[nodiscard]] std::string json_members(const Record& record);

/// `text` as a JSON string. Bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace distinit::detail
