#include "audit/xxh3.hpp"

void distinit::detail::xxh3_update_avx512(void* state, const void* data, size_t bytes) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state), data, bytes);
}
