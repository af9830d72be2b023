// Fills arrays with random draws. It works in chunks that stay in the first-level cache, with two
// passes over each. First the counter-based generator Philox writes random bits, in blocks of 128.
// Then a vectorized loop applies the distribution's `Map`, which turns bits into values.

#include "random/fill.hpp"

#include <algorithm>
#include <array>
#include <distinit/random.hpp>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace distinit::detail::draw {
namespace {

/// This many blocks go through Philox together, to hide the latency of its multiplications.
constexpr std::size_t group_blocks = 16;
constexpr std::size_t chunk_blocks = 256;

/// Writes the bits of `blocks` blocks, from block `first` on.
template <class Bits>
void generate_baseline(Source source, std::uint64_t first, std::size_t blocks, Bits* bits) {
  for (std::size_t i = 0; i < blocks; ++i) {
    const Block block = block_at<Bits>(source, first + i);
    for (unsigned slot = 0; slot < draws_per_block<Bits>; ++slot) {
      *bits++ = bits_in<Bits>(block, slot);
    }
  }
}

#ifdef __x86_64__

/// The words of four blocks, each in the low half of a 64-bit lane. The high halves hold leftovers,
/// which the multiplication ignores.
struct FourBlocks {
  __m256i word_0, word_1, word_2, word_3;
};

DISTINIT_AVX2 inline __m256i in_all_lanes(std::uint64_t value) {
  return _mm256_set1_epi64x(static_cast<std::int64_t>(value));
}

DISTINIT_AVX2 inline void philox_round(FourBlocks& blocks, __m256i key_0, __m256i key_1) {
  const __m256i product_0 = _mm256_mul_epu32(blocks.word_0, in_all_lanes(philox_multiplier_0));
  const __m256i product_1 = _mm256_mul_epu32(blocks.word_2, in_all_lanes(philox_multiplier_1));
  blocks = {_mm256_srli_epi64(product_1, 32) ^ (blocks.word_1 ^ key_0), product_1,
            _mm256_srli_epi64(product_0, 32) ^ (blocks.word_3 ^ key_1), product_0};
}

/// Stores the blocks of lanes 0, 2, 1 and 3.
DISTINIT_AVX2 inline void store_blocks(const FourBlocks& blocks, __m256i* out) {
  const __m256i low = _mm256_blend_epi32(blocks.word_0, _mm256_slli_epi64(blocks.word_1, 32), 0xAA);
  const __m256i high =
      _mm256_blend_epi32(blocks.word_2, _mm256_slli_epi64(blocks.word_3, 32), 0xAA);
  _mm256_storeu_si256(out, _mm256_unpacklo_epi64(low, high));
  _mm256_storeu_si256(out + 1, _mm256_unpackhi_epi64(low, high));
}

/// The same as `generate_baseline`, but rounds `blocks` up to whole groups.
template <class Bits>
DISTINIT_AVX2 void generate_avx2(Source source, std::uint64_t first, std::size_t blocks,
                                 Bits* bits) {
  const __m256i sequence = in_all_lanes(sequence_of<Bits>(source));
  __m256i counter = _mm256_add_epi64(in_all_lanes(first), _mm256_setr_epi64x(0, 2, 1, 3));
  auto* out = reinterpret_cast<__m256i*>(bits);
  for (std::size_t done = 0; done < blocks; done += group_blocks) {
    std::array<FourBlocks, group_blocks / 4> group;
    for (FourBlocks& four : group) {
      four = {counter, _mm256_srli_epi64(counter, 32), sequence, _mm256_srli_epi64(sequence, 32)};
      counter = _mm256_add_epi64(counter, in_all_lanes(4));
    }
    __m256i key_0 = in_all_lanes(low_word(source.key));
    __m256i key_1 = in_all_lanes(high_word(source.key));
#pragma GCC unroll 10
    for (int round = 0; round < philox_rounds; ++round) {
      for (FourBlocks& four : group) philox_round(four, key_0, key_1);
      key_0 = _mm256_add_epi64(key_0, in_all_lanes(philox_key_step_0));
      key_1 = _mm256_add_epi64(key_1, in_all_lanes(philox_key_step_1));
    }
    for (const FourBlocks& four : group) {
      store_blocks(four, out);
      out += 2;
    }
  }
}

#endif

// Maps are passed by value, so that the compiler sees that writing `values` cannot change them.
// These loops must be inlined to be compiled for AVX2, and Clang flattens only one level of calls.

template <class Map>
[[gnu::always_inline]] inline void map_chunk(Map map, const typename Map::Bits* bits,
                                             std::span<typename Map::Value> values) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = map(bits[i]);
}

/// Computes every draw by the formula for the distribution's centre, and then recomputes the few
/// that lie in a tail.
[[gnu::always_inline]] inline void map_chunk(NormalMap<float> map, const std::uint32_t* bits,
                                             std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = map.scaled(central_normal(bits[i]));

  constexpr std::size_t stretch_values = 64;
  for (std::size_t start = 0; start < values.size(); start += stretch_values) {
    const std::size_t end = std::min(start + stretch_values, values.size());
    std::int32_t least = tail_depth;
    for (std::size_t i = start; i < end; ++i) least = std::min(least, depth_of(bits[i]));
    if (least == tail_depth) continue;
    for (std::size_t i = start; i < end; ++i) {
      if (depth_of(bits[i]) < tail_depth) values[i] = map(bits[i]);
    }
  }
}

using ChunkOfDoubles = std::array<double, chunk_blocks * draws_per_block<std::uint64_t>>;

/// Does the same for doubles. Tail values are common here, so they are collected without a branch.
[[gnu::always_inline]] inline void quantiles(const ChunkOfDoubles& p, std::size_t count,
                                             ChunkOfDoubles& z) {
  for (std::size_t i = 0; i < count; ++i) z[i] = central_quantile(p[i]);
  std::array<std::size_t, ChunkOfDoubles().size()> tails;
  std::size_t found = 0;
  for (std::size_t i = 0; i < count; ++i) {
    tails[found] = i;
    found += is_central(p[i]) ? 0 : 1;
  }
  for (const std::size_t i : std::span(tails).first(found)) z[i] = tail_quantile(p[i]);
}

[[gnu::always_inline]] inline void map_chunk(NormalMap<double> map, const std::uint64_t* bits,
                                             std::span<double> values) {
  ChunkOfDoubles p;
  ChunkOfDoubles z;
  for (std::size_t i = 0; i < values.size(); ++i) p[i] = tail_probability(bits[i]);
  quantiles(p, values.size(), z);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = map.scaled(signed_by(bits[i], -z[i]));
}

template <class T>
[[gnu::always_inline]] inline void map_chunk(TruncatedNormalMap<T> map, const std::uint64_t* bits,
                                             std::span<T> values) {
  ChunkOfDoubles p;
  ChunkOfDoubles z;
  for (std::size_t i = 0; i < values.size(); ++i) p[i] = map.probability(bits[i]);
  quantiles(p, values.size(), z);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = map.scaled(z[i]);
}

template <auto Generate, class Map>
[[gnu::always_inline]] inline void fill_chunks(Source source, std::uint64_t position,
                                               const Map& map,
                                               std::span<typename Map::Value> values) {
  using Bits = typename Map::Bits;
  constexpr std::size_t per_block = draws_per_block<Bits>;
  alignas(32) std::array<Bits, chunk_blocks * per_block> bits;
  while (!values.empty()) {
    // Chunks end at multiples of their size, so that none straddles the wrap at position 2^64.
    const std::size_t count = std::min(values.size(), bits.size() - position % bits.size());
    const std::size_t skipped = position % per_block;
    Generate(source, position / per_block, (skipped + count + per_block - 1) / per_block,
             bits.data());
    map_chunk(map, bits.data() + skipped, values.first(count));
    values = values.subspan(count);
    position += count;
  }
}

#ifdef __x86_64__
template <class Map>
DISTINIT_AVX2 void fill_avx2(Source source, std::uint64_t position, const Map& map,
                             std::span<typename Map::Value> values) {
  fill_chunks<generate_avx2<typename Map::Bits>>(source, position, map, values);
}
#endif

}  // namespace

template <class Map>
void fill_with([[maybe_unused]] Instructions instructions, Source source, std::uint64_t position,
               const Map& map, std::span<typename Map::Value> values) noexcept {
#ifdef __x86_64__
  if (instructions == Instructions::avx2) return fill_avx2(source, position, map, values);
#endif
  fill_chunks<generate_baseline<typename Map::Bits>>(source, position, map, values);
}

template <class Map>
void fill(Source source, std::uint64_t position, const Map& map,
          std::span<typename Map::Value> values) noexcept {
  fill_with(best_instructions(), source, position, map, values);
}

template <class Map>
typename Map::Value value_at(Source source, std::uint64_t position, const Map& map) noexcept {
  return map(bits_at<typename Map::Bits>(source, position));
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define DISTINIT_COMPILE_DRAWS(Map)                                                      \
  template Map::Value value_at(Source, std::uint64_t, const Map&) noexcept;              \
  template void fill(Source, std::uint64_t, const Map&, std::span<Map::Value>) noexcept; \
  template void fill_with(Instructions, Source, std::uint64_t, const Map&,               \
                          std::span<Map::Value>) noexcept
// NOLINTEND(bugprone-macro-parentheses)

DISTINIT_COMPILE_DRAWS(UniformMap<float>);
DISTINIT_COMPILE_DRAWS(UniformMap<double>);
DISTINIT_COMPILE_DRAWS(UniformIntMap);
DISTINIT_COMPILE_DRAWS(NormalMap<float>);
DISTINIT_COMPILE_DRAWS(NormalMap<double>);
DISTINIT_COMPILE_DRAWS(TruncatedNormalMap<float>);
DISTINIT_COMPILE_DRAWS(TruncatedNormalMap<double>);
DISTINIT_COMPILE_DRAWS(BernoulliMap);

}  // namespace distinit::detail::draw
