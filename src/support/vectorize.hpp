#pragma once

#include <distinit/detail/host_device.hpp>

/// Compiles a function once for each vector width. The dynamic loader picks the widest that the CPU
/// has. It is off under ThreadSanitizer, whose runtime is not ready when the loader makes that
/// choice.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define DISTINIT_VECTOR_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define DISTINIT_VECTOR_CLONES
#endif

/// Put this before a loop whose output may be the same array as its input. Without it, the compiler
/// would detect the overlap at run time and use a scalar loop.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // A sanitizer keeps loops from being vectorised.
#define DISTINIT_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define DISTINIT_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif
