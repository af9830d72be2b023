#pragma once

#include <cfenv>

namespace distinit::detail {

/// A thread's floating-point mode: its rounding, and whether it flushes subnormals to zero. It
/// affects the bits of a sum, so a sum keeps its caller's mode on whichever thread it runs.
class FloatMode {
 public:
  /// Captures the calling thread's mode.
  FloatMode() noexcept { fegetmode(&mode_); }

  void apply() const noexcept { fesetmode(&mode_); }

 private:
  femode_t mode_{};
};

/// Gives this thread a mode until the end of the scope.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(const FloatMode& mode) noexcept { mode.apply(); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { before_.apply(); }

 private:
  FloatMode before_;
};

}  // namespace distinit::detail
