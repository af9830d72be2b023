#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <span>

namespace distinit::detail {

class Hasher;

/// A summary of a tensor's values, by which `check` and `diff` distinguish a last-bit drift from a
/// gross error. The same data gives the same figures on any CPU. They cover the finite elements,
/// and are 0 if there are none.
struct Statistics {
  double min = 0;
  double max = 0;
  double mean = 0;
  double mean_abs = 0;
  /// A mean with a weight from -1 to 1 for each position, so that it notices reordered elements.
  double weighted = 0;

  /// How many elements are NaN or infinite, and the index of the first.
  std::uint64_t non_finite = 0;
  std::uint64_t first_non_finite = 0;

  friend bool operator==(const Statistics&, const Statistics&) = default;
};

/// Also feeds `data` to `hasher`, if there is one, in the same pass over memory.
[[nodiscard]] Statistics statistics_of(DType dtype, std::span<const std::byte> data,
                                       Hasher* hasher = nullptr);

}  // namespace distinit::detail
