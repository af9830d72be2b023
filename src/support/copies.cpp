// Replacements for memcpy on memory that ranks share, and on data that is too large for the cache.

#include "support/copies.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "support/avx2.hpp"
#include "support/cache_line.hpp"
#include "support/vectorize.hpp"

namespace distinit::detail {
namespace {

using CopyVector = std::uint64_t __attribute__((vector_size(32)));

/// Keeps the compiler from turning a loop back into memcpy.
void keep_loop() { asm volatile("" ::: "memory"); }

/// The function is aligned so that its short loop lies within one cache line. Otherwise the speed
/// of small collectives depends on where the linker happens to put it.
[[gnu::aligned(cache_line_bytes)]] DISTINIT_VECTOR_CLONES void copy_lines(const std::byte* from,
                                                                          std::byte* to,
                                                                          std::size_t lines) {
  for (std::size_t done = 0; done < lines * cache_line_bytes; done += sizeof(CopyVector)) {
    CopyVector vector;
    std::memcpy(&vector, from + done, sizeof vector);
    std::memcpy(to + done, &vector, sizeof vector);
    keep_loop();
  }
}

DISTINIT_VECTOR_CLONES void trade_each(std::byte* slot, std::byte* taken, const std::byte* given,
                                       std::size_t count) {
  DISTINIT_INDEPENDENT_ITERATIONS
  for (std::size_t i = 0; i < count; ++i) {
    taken[i] = slot[i];
    slot[i] = given[i];
  }
}

/// Copies the unaligned head and tail itself, and the cache lines in between by `copy_whole_lines`.
void copy_by_lines(std::span<const std::byte> bytes, void* to, const auto& copy_whole_lines) {
  auto* const target = static_cast<std::byte*>(to);
  const std::size_t head = values_before_line(target, bytes.size());
  const std::size_t lines = (bytes.size() - head) / cache_line_bytes;
  const std::size_t tail = head + lines * cache_line_bytes;
  std::ranges::copy(bytes.first(head), target);
  copy_whole_lines(bytes.data() + head, target + head, lines);
  std::ranges::copy(bytes.subspan(tail), target + tail);
}

#ifdef __x86_64__
DISTINIT_AVX2 void store_non_temporal(const std::byte* from, std::byte* to, std::size_t lines) {
  for (std::size_t done = 0; done < lines * cache_line_bytes; done += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done)));
  }
  _mm_sfence();
}
#endif

}  // namespace

void copy_between_cores(std::span<const std::byte> bytes, void* to) {
  copy_by_lines(bytes, to, [](auto... arguments) { copy_lines(arguments...); });
}

void trade_between_cores(std::byte* slot, std::span<std::byte> taken,
                         std::span<const std::byte> given) {
  const std::size_t both = std::min(taken.size(), given.size());
  const std::size_t head = values_before_line(slot, both);
  trade_each(slot, taken.data(), given.data(), head);
  trade_each(slot + head, taken.data() + head, given.data() + head, both - head);
  copy_between_cores({slot + both, taken.size() - both}, taken.data() + both);
  copy_between_cores(given.subspan(both), slot + both);
}

void copy_non_temporal(std::span<const std::byte> bytes, void* to) {
#ifdef __x86_64__
  if (best_instructions() == Instructions::avx2)
    return copy_by_lines(bytes, to, store_non_temporal);
#endif
  std::ranges::copy(bytes, static_cast<std::byte*>(to));
}

}  // namespace distinit::detail
