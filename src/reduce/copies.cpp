#include "reduce/copies.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "reduce/kernels.hpp"
#include "support/avx2.hpp"
#include "support/cache_line.hpp"
#include "support/portable.hpp"

namespace distinit::detail {
namespace {

template <class W>
DISTINIT_VECTOR_CLONES void trade_each(W* slot, W* taken, const W* given, std::size_t count) {
  DISTINIT_INDEPENDENT_ITERATIONS
  for (std::size_t i = 0; i < count; ++i) {
    taken[i] = slot[i];
    slot[i] = given[i];
  }
}

#ifdef __x86_64__
/// Whole cache lines, to the start of one.
DISTINIT_AVX2 void stream_lines(const std::byte* from, std::byte* to, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes; done += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done)));
  }
  _mm_sfence();
}
#endif

}  // namespace

template <class W>
void copy_between_cores(std::span<const W> values, W* to) {
  // The compiler would turn a loop that does nothing but copy back into memcpy.
  narrow<W>(values.data(), to, values.size());
}

template <class W>
void trade_between_cores(W* slot, std::span<W> taken, std::span<const W> given) {
  const std::size_t both = std::min(taken.size(), given.size());
  const std::size_t head = values_before_line(slot, both);
  trade_each(slot, taken.data(), given.data(), head);
  trade_each(slot + head, taken.data() + head, given.data() + head, both - head);
  copy_between_cores<W>({slot + both, taken.size() - both}, taken.data() + both);
  copy_between_cores(given.subspan(both), slot + both);
}

void copy_past_cache(std::span<const std::byte> bytes, void* to) {
  auto* next = static_cast<std::byte*>(to);
#ifdef __x86_64__
  const std::size_t head = values_before_line(next, bytes.size());
  if (best_instructions() == Instructions::avx2 && bytes.size() > head) {
    const std::size_t body = (bytes.size() - head) / cache_line_bytes * cache_line_bytes;
    std::copy_n(bytes.data(), head, next);
    stream_lines(&bytes[head], next + head, body);
    bytes = bytes.subspan(head + body);
    next += head + body;
  }
#endif
  std::ranges::copy(bytes, next);
}

template void copy_between_cores(std::span<const float>, float*);
template void copy_between_cores(std::span<const double>, double*);
template void trade_between_cores(float*, std::span<float>, std::span<const float>);
template void trade_between_cores(double*, std::span<double>, std::span<const double>);

}  // namespace distinit::detail
