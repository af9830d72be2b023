#pragma once

// xxHash picks its vector code when it is compiled, so the build compiles it once for each width.
// Those files must include nothing else, or the linker might keep their AVX copy of an inline
// function for all callers.

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace distinit::detail {

void xxh3_update_avx2(void* state, const void* data, size_t bytes);
void xxh3_update_avx512(void* state, const void* data, size_t bytes);

}  // namespace distinit::detail
