#pragma once

namespace distinit::detail {

/// Some hot loops are compiled twice: for any CPU, and for AVX2. This selects one version. Both
/// give the same bits, which the tests check by running each.
enum class Instructions { baseline, avx2 };

[[nodiscard]] inline Instructions best_instructions() noexcept {
#ifdef __x86_64__
  // A user's static initializer may call this before the compiler's CPU detection has run.
  static const bool has_avx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));
  if (has_avx2) return Instructions::avx2;
#endif
  return Instructions::baseline;
}

}  // namespace distinit::detail

/// Compiles a function, and all that it calls, for `Instructions::avx2`.
#ifdef __x86_64__
#define DISTINIT_AVX2 [[gnu::target("avx2"), gnu::flatten]]
#else
#define DISTINIT_AVX2
#endif
