#pragma once

// The arithmetic of one random draw, for the library and for CUDA kernels. Not part of the public
// API. Results depend on every constant and on the order of all operations, so none may change; see
// docs/formats.md.
//
// On the host, only the library calls the floating-point functions in this file, because a user's
// compiler flags could fuse or reorder their operations.

#include <cstdint>
#include <distinit/detail/host_device.hpp>
#include <type_traits>

namespace distinit::detail::draw {

// ---- Random bits

/// A counter or an output of Philox. Words 0 and 1 are `low`, the lower word first.
struct Block {
  std::uint64_t low;
  std::uint64_t high;
};

inline constexpr int philox_rounds = 10;
inline constexpr std::uint32_t philox_multiplier_0 = 0xD2511F53;
inline constexpr std::uint32_t philox_multiplier_1 = 0xCD9E8D57;
inline constexpr std::uint32_t philox_key_step_0 = 0x9E3779B9;
inline constexpr std::uint32_t philox_key_step_1 = 0xBB67AE85;

DISTINIT_HOST_DEVICE constexpr std::uint32_t low_word(std::uint64_t pair) {
  return static_cast<std::uint32_t>(pair);
}

DISTINIT_HOST_DEVICE constexpr std::uint32_t high_word(std::uint64_t pair) {
  return static_cast<std::uint32_t>(pair >> 32);
}

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
DISTINIT_HOST_DEVICE constexpr Block philox(Block counter, std::uint64_t key) {
  std::uint32_t word[] = {low_word(counter.low), high_word(counter.low), low_word(counter.high),
                          high_word(counter.high)};
  std::uint32_t key_0 = low_word(key);
  std::uint32_t key_1 = high_word(key);
  for (int round = 0; round < philox_rounds; ++round) {
    const std::uint64_t product_0 = std::uint64_t{philox_multiplier_0} * word[0];
    const std::uint64_t product_1 = std::uint64_t{philox_multiplier_1} * word[2];
    word[0] = high_word(product_1) ^ (word[1] ^ key_0);
    word[1] = low_word(product_1);
    word[2] = high_word(product_0) ^ (word[3] ^ key_1);
    word[3] = low_word(product_0);
    key_0 += philox_key_step_0;
    key_1 += philox_key_step_1;
  }
  return {word[0] | std::uint64_t{word[1]} << 32, word[2] | std::uint64_t{word[3]} << 32};
}

/// The 128 bits that tell one stream from another.
struct Source {
  std::uint64_t key = 0;
  std::uint64_t sequence = 0;
};

/// The meaning of a number from which a stream is derived. It makes rank 3, step 3 and sample 3
/// lead to different streams.
enum class Tag : std::uint64_t {
  master_seed = 1,
  length,
  text,
  seed,
  rank,
  step,
  leaf,
  sample,
  epoch
};

/// The child stream of `parent` for one number.
DISTINIT_HOST_DEVICE constexpr Source derive(Source parent, Tag tag, std::uint64_t number) {
  const std::uint64_t key = parent.key ^ static_cast<std::uint64_t>(tag);
  const Block child = philox({number, parent.sequence}, key);
  return {child.low, child.high};
}

/// `Bits` is what one draw consumes: std::uint32_t, std::uint64_t or a Block.
template <class Bits>
inline constexpr unsigned draws_per_block = 16 / sizeof(Bits);

/// Each width of draw has a sequence of its own, so that two positions never share bits.
template <class Bits>
DISTINIT_HOST_DEVICE constexpr std::uint64_t sequence_of(Source source) {
  return source.sequence ^ (sizeof(Bits) / 8);
}

template <class Bits>
DISTINIT_HOST_DEVICE constexpr Block block_at(Source source, std::uint64_t block) {
  return philox({block, sequence_of<Bits>(source)}, source.key);
}

template <class Bits>
DISTINIT_HOST_DEVICE constexpr Bits bits_in(Block block, std::uint64_t slot) {
  if constexpr (sizeof(Bits) == 4) {
    return low_word((slot < 2 ? block.low : block.high) >> (slot % 2 * 32));
  } else if constexpr (sizeof(Bits) == 8) {
    return slot == 0 ? block.low : block.high;
  } else {
    return block;
  }
}

/// The random bits of draw number `position` of a stream.
template <class Bits>
DISTINIT_HOST_DEVICE constexpr Bits bits_at(Source source, std::uint64_t position) {
  return bits_in<Bits>(block_at<Bits>(source, position / draws_per_block<Bits>),
                       position % draws_per_block<Bits>);
}

// ---- Correctly rounded operations. nvcc neither fuses nor approximates its intrinsics.

#ifdef __CUDA_ARCH__
__device__ inline float add(float a, float b) { return __fadd_rn(a, b); }
__device__ inline float mul(float a, float b) { return __fmul_rn(a, b); }
__device__ inline float div(float a, float b) { return __fdiv_rn(a, b); }
__device__ inline double add(double a, double b) { return __dadd_rn(a, b); }
__device__ inline double mul(double a, double b) { return __dmul_rn(a, b); }
__device__ inline double div(double a, double b) { return __ddiv_rn(a, b); }
__device__ inline double root(double a) { return __dsqrt_rn(a); }
#else
DISTINIT_HOST_DEVICE inline float add(float a, float b) { return a + b; }
DISTINIT_HOST_DEVICE inline float mul(float a, float b) { return a * b; }
DISTINIT_HOST_DEVICE inline float div(float a, float b) { return a / b; }
DISTINIT_HOST_DEVICE inline double add(double a, double b) { return a + b; }
DISTINIT_HOST_DEVICE inline double mul(double a, double b) { return a * b; }
DISTINIT_HOST_DEVICE inline double div(double a, double b) { return a / b; }
DISTINIT_HOST_DEVICE inline double root(double a) { return __builtin_sqrt(a); }
#endif

/// `x`, negated if the top bit of `bits` is set.
template <class T, class Bits>
DISTINIT_HOST_DEVICE inline T signed_by(Bits bits, T x) {
  return same_bits<T>(same_bits<Bits>(x) ^ (bits & ~(~Bits{0} >> 1)));
}

/// Horner's rule, from the constant term up.
template <class T, class... Higher>
DISTINIT_HOST_DEVICE inline T polynomial([[maybe_unused]] T x, T constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return add(constant, mul(x, polynomial(x, higher...)));
  }
}

// ---- The normal distribution

// Both logarithms take a normal number, split it into 2^e m with m within a factor sqrt(2) of 1,
// and add up the series of 2 atanh((m - 1) / (m + 1)).

DISTINIT_HOST_DEVICE inline float logarithm(float x) {
  const auto bits = same_bits<std::int32_t>(x);
  const std::int32_t e = (bits - 0x3F3504F3) >> 23;
  const auto m = same_bits<float>(bits - (e << 23));
  const float s = div(add(m, -1.0F), add(m, 1.0F));
  const float series = polynomial(mul(s, s), 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7);
  return add(mul(static_cast<float>(e), 0.693147182F), mul(s, series));
}

DISTINIT_HOST_DEVICE inline double logarithm(double x) {
  const auto bits = same_bits<std::int64_t>(x);
  const std::int64_t e = (bits - 0x3FE6A09E667F3BCD) >> 52;
  const auto m = same_bits<double>(bits - (e << 52));
  const double s = div(add(m, -1.0), add(m, 1.0));
  const double series = polynomial(mul(s, s), 2.0, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11,
                                   2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19);
  return add(mul(static_cast<double>(e), 0.69314718055994529), mul(s, series));
}

// The inverse of the standard normal distribution function is algorithm AS 241 (Wichura, 1988).

DISTINIT_HOST_DEVICE inline bool is_central(double p) {
  const double q = add(p, -0.5);
  return signed_by(same_bits<std::uint64_t>(q), q) <= 0.425;
}

DISTINIT_HOST_DEVICE inline double central_quantile(double p) {
  const double q = add(p, -0.5);
  const double r = add(0.180625, -mul(q, q));
  const double top = polynomial(
      r, 3.3871328727963666080, 133.14166789178437745, 1971.5909503065514427, 13731.693765509461125,
      45921.953931549871457, 67265.770927008700853, 33430.575583588128105, 2509.0809287301226727);
  const double bottom = polynomial(
      r, 1.0, 42.313330701600911252, 687.18700749205790830, 5394.1960214247511077,
      21213.794301586595867, 39307.895800092710610, 28729.085735721942674, 5226.4952788528545610);
  return div(mul(top, q), bottom);
}

/// How far from 0 a tail of probability `p` begins.
DISTINIT_HOST_DEVICE inline double tail_distance(double p) {
  const double r = root(-logarithm(p));
  if (r <= 5.0) {
    const double x = add(r, -1.6);
    return div(
        polynomial(x, 1.42343711074968357734, 4.63033784615654529590, 5.76949722146069140550,
                   3.64784832476320460504, 1.27045825245236838258, 2.41780725177450611770e-1,
                   2.27238449892691845833e-2, 7.74545014278341407640e-4),
        polynomial(x, 1.0, 2.05319162663775882187, 1.67638483018380384940,
                   6.89767334985100004550e-1, 1.48103976427480074590e-1, 1.51986665636164571966e-2,
                   5.47593808499534494600e-4, 1.05075007164441684324e-9));
  }
  const double x = add(r, -5.0);
  return div(
      polynomial(x, 6.65790464350110377720, 5.46378491116411436990, 1.78482653991729133580,
                 2.96560571828504891230e-1, 2.65321895265761230930e-2, 1.24266094738807843860e-3,
                 2.71155556874348757815e-5, 2.01033439929228813265e-7),
      polynomial(x, 1.0, 5.99832206555887937690e-1, 1.36929880922735805310e-1,
                 1.48753612908506148525e-2, 7.86869131145613259100e-4, 1.84631831751005468180e-5,
                 1.42151175831644588870e-7, 2.04426310338993978564e-15));
}

DISTINIT_HOST_DEVICE inline double tail_quantile(double p) {
  const double rest = add(1.0, -p);
  return signed_by(same_bits<std::uint64_t>(add(p, -0.5)), tail_distance(p < rest ? p : rest));
}

DISTINIT_HOST_DEVICE inline double quantile(double p) {
  return is_central(p) ? central_quantile(p) : tail_quantile(p);
}

// A normal draw takes its sign from the top bit. The other bits, called the depth, give its
// magnitude, and count inwards from the far end of the tail. So the two halves of the distribution
// are mirror images, and the tails have the finest resolution.

DISTINIT_HOST_DEVICE inline double tail_probability(std::uint64_t bits) {
  const auto depth = static_cast<std::int64_t>(bits << 1 >> 1);
  return mul(add(static_cast<double>(depth), 0.5), 0x1p-64);
}

DISTINIT_HOST_DEVICE inline double standard_normal(std::uint64_t bits) {
  return signed_by(bits, -quantile(tail_probability(bits)));
}

DISTINIT_HOST_DEVICE constexpr std::int32_t depth_of(std::uint32_t bits) {
  return static_cast<std::int32_t>(bits & 0x7FFFFFFF);
}

/// One float draw in 1024 has a smaller depth than this, and is computed as a double.
inline constexpr std::int32_t tail_depth = 1 << 21;

/// A float draw whose depth is at least `tail_depth`, without any branch. As in Giles (2011),
/// sqrt(2) erfinv(x) / x is approximated by a polynomial in -log(1 - x^2). Our polynomial
/// interpolates at 10 Chebyshev nodes of [0, 6.25].
DISTINIT_HOST_DEVICE inline float central_normal(std::uint32_t bits) {
  const float outside = mul(add(static_cast<float>(depth_of(bits)), 0.5F), 0x1p-31F);
  const float x = mul(add(static_cast<float>(depth_of(~bits)), 0.5F), 0x1p-31F);
  const float v = add(-3.125F, -logarithm(mul(outside, add(1.0F, x))));
  const float v2 = mul(v, v);
  const float even = polynomial(v2, 2.3386209F, -0.00853381865F, 0.000264848961F, -2.15968953e-06F,
                                -1.20603385e-08F);
  const float odd = polynomial(v2, 0.339634955F, -0.00104750495F, -1.96400379e-05F, 6.02128864e-07F,
                               -6.52433574e-09F);
  return signed_by(bits, mul(x, add(even, mul(v, odd))));
}

DISTINIT_HOST_DEVICE inline float standard_normal(std::uint32_t bits) {
  if (depth_of(bits) >= tail_depth) return central_normal(bits);
  const double size = tail_distance(mul(add(depth_of(bits), 0.5), 0x1p-32));
  return signed_by(bits, static_cast<float>(size));
}

// ---- Maps from `Bits` to a `Value`, one for each distribution

template <class T>
using BitsFor = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

template <class T>
struct UniformMap {
  using Bits = BitsFor<T>;
  using Value = T;
  T low;
  T width;
  T last;  ///< The number below the upper bound, which rounding could otherwise reach.

  DISTINIT_HOST_DEVICE T operator()(Bits bits) const {
    constexpr int digits = sizeof(T) == 4 ? 24 : 53;
    constexpr T step = T{1} / (Bits{1} << digits);
    const auto steps = static_cast<std::make_signed_t<Bits>>(bits >> (8 * sizeof(T) - digits));
    const T value = add(low, mul(width, mul(static_cast<T>(steps), step)));
    return value < last ? value : last;
  }
};

template <class T>
struct NormalMap {
  using Bits = BitsFor<T>;
  using Value = T;
  T mean;
  T stddev;

  [[nodiscard]] DISTINIT_HOST_DEVICE T scaled(T z) const { return add(mean, mul(stddev, z)); }
  DISTINIT_HOST_DEVICE T operator()(Bits bits) const { return scaled(standard_normal(bits)); }
};

/// Inverts a uniform probability between those of the bounds, so no draw is ever rejected.
template <class T>
struct TruncatedNormalMap {
  using Bits = std::uint64_t;
  using Value = T;
  UniformMap<double> probability;
  NormalMap<double> normal;
  T low;
  T high;

  [[nodiscard]] DISTINIT_HOST_DEVICE T scaled(double z) const {
    const auto value = static_cast<T>(normal.scaled(z));
    const T raised = value > low ? value : low;
    return raised < high ? raised : high;
  }
  DISTINIT_HOST_DEVICE T operator()(Bits bits) const { return scaled(quantile(probability(bits))); }
};

/// floor(bits * count / 2^128). With so many bits the bias is below 2^-64 without any rejection.
DISTINIT_HOST_DEVICE constexpr std::uint64_t below(std::uint64_t count, Block bits) {
  __extension__ using Wide = unsigned __int128;
  return static_cast<std::uint64_t>((Wide{bits.high} * count + (Wide{bits.low} * count >> 64)) >>
                                    64);
}

struct UniformIntMap {
  using Bits = Block;
  using Value = std::int64_t;
  std::uint64_t low;
  std::uint64_t count;

  DISTINIT_HOST_DEVICE Value operator()(Bits bits) const {
    return static_cast<Value>(low + below(count, bits));
  }
};

struct BernoulliMap {
  using Bits = std::uint32_t;
  using Value = std::uint8_t;
  std::uint64_t threshold;  ///< From 0 to 2^32.

  DISTINIT_HOST_DEVICE Value operator()(Bits bits) const {
    // Comparing in 32 bits vectorises better.
    return static_cast<Value>(high_word(threshold) | (bits < low_word(threshold) ? 1 : 0));
  }
};

}  // namespace distinit::detail::draw
