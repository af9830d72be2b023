#pragma once

#include <cstdint>

#include "audit/record.hpp"

namespace distinit::cli {

/// How two records compare, from the mildest to the worst.
enum class Severity : std::uint8_t {
  absent,  ///< Neither run has such a record.
  same,
  rounding,   ///< Other bits, but the statistics are as close as rounding leaves them.
  gross,      ///< Other values.
  unmatched,  ///< Another name, type or shape, or a record in one run only.
};

/// False for integers.
[[nodiscard]] bool rounds(DType dtype);

/// The largest difference between two records' statistics, relative to the size of the elements.
[[nodiscard]] double gap_between(const detail::Record& first, const detail::Record& second);

[[nodiscard]] Severity severity_of(const detail::Record& first, const detail::Record& second);

}  // namespace distinit::cli
