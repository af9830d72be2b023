#pragma once

#include <cstdint>

#include "audit/record.hpp"

// Grades the difference between two records, so that a report can tell rounding from a mistake.

namespace distinit::cli {

/// How two records compare, from the mildest to the worst.
enum class Severity : std::uint8_t {
  absent,  ///< Neither run has such a record.
  same,
  rounding,   ///< Different bits, but the statistics are close enough for rounding.
  gross,      ///< Clearly different values.
  unmatched,  ///< A different name, type or shape, or a record in one run only.
};

/// Whether arithmetic in this type rounds. False for integers.
[[nodiscard]] bool rounds(DType dtype);

/// The largest difference between two records' statistics, relative to the elements' magnitude. It
/// is at most 2.
[[nodiscard]] double gap_between(const detail::Record& first, const detail::Record& second);

[[nodiscard]] Severity severity_of(const detail::Record& first, const detail::Record& second);

}  // namespace distinit::cli
