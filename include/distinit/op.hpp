#pragma once

namespace distinit {

/// Integers wrap around. Booleans combine by "or" for `sum` and `max`, and else by "and". Among
/// floats, a NaN wins `min` and `max`, and -0 is less than +0.
enum class Op { sum, min, max, product };

}  // namespace distinit
