#pragma once

namespace distinit::detail {

/// Which copy of a loop runs. All copies give the same bits, which tests check by naming each.
enum class Instructions { portable, avx2 };

[[nodiscard]] inline Instructions best_instructions() noexcept {
#ifdef __x86_64__
  // A user's static initializer may get here before the one that examines the CPU.
  static const bool has_avx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));
  if (has_avx2) return Instructions::avx2;
#endif
  return Instructions::portable;
}

}  // namespace distinit::detail

/// Compiles a function, and all that it calls, for `Instructions::avx2`.
#ifdef __x86_64__
#define DISTINIT_AVX2 [[gnu::target("avx2"), gnu::flatten]]
#else
#define DISTINIT_AVX2
#endif
