#pragma once

namespace distinit {

/// How a reduction combines values. Integers wrap around. Booleans combine by "or" for `sum` and
/// `max`, and by "and" for the others. Among floats, `min` and `max` give NaN if any value is NaN,
/// and take -0 to be less than +0.
enum class Op { sum, min, max, product };

}  // namespace distinit
