#include "trace/severity.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

namespace distinit::cli {
namespace {

/// The largest gap that adding in another order commonly leaves. Integers do not round.
std::optional<double> rounding_gap(DType dtype) {
  switch (dtype) {
    case DType::float64:
      return 1e-10;
    case DType::float32:
      return 1e-5;
    case DType::float16:
      return 2e-3;
    case DType::bfloat16:
      return 2e-2;
    default:
      return std::nullopt;
  }
}

}  // namespace

bool rounds(DType dtype) { return rounding_gap(dtype).has_value(); }

double gap_between(const detail::Record& first, const detail::Record& second) {
  const detail::Statistics& a = first.statistics;
  const detail::Statistics& b = second.statistics;
  // Means may cancel to nearly 0, so they are measured against the typical element.
  const double typical = std::max(a.mean_abs, b.mean_abs);
  const double largest =
      std::max({std::abs(a.min), std::abs(a.max), std::abs(b.min), std::abs(b.max)});
  const auto relative = [](double x, double y, double scale) {
    return scale > 0 ? std::fmin(std::abs(x - y) / scale, 2) : 0;
  };
  return std::max({relative(a.min, b.min, largest), relative(a.max, b.max, largest),
                   relative(a.mean, b.mean, typical), relative(a.mean_abs, b.mean_abs, typical),
                   relative(a.weighted, b.weighted, typical)});
}

Severity severity_of(const detail::Record& first, const detail::Record& second) {
  if (first.name != second.name || first.dtype != second.dtype || first.shape != second.shape) {
    return Severity::unmatched;
  }
  if (first.fingerprint == second.fingerprint && first.statistics == second.statistics) {
    return Severity::same;
  }
  const auto limit = rounding_gap(first.dtype);
  const bool is_close = limit && gap_between(first, second) <= *limit &&
                        first.statistics.non_finite == second.statistics.non_finite;
  return is_close ? Severity::rounding : Severity::gross;
}

}  // namespace distinit::cli
