#pragma once

#include <concepts>
#include <cstdint>
#include <distinit/detail/draw.hpp>

// The distributions that a `RandomStream` can draw from. Each is a small value without state.
// Construct it on the host, where a bad parameter throws. Then use it on the host, or pass it to a
// CUDA kernel.

namespace distinit {

namespace detail {

template <class T>
concept Real = std::same_as<T, float> || std::same_as<T, double>;

template <class Map>
struct Distribution {
  using value_type = typename Map::Value;
  /// Not part of the public API.
  Map map;
};

}  // namespace detail

/// Uniform numbers from `low` up to but not including `high`.
template <detail::Real T = float>
struct Uniform : detail::Distribution<detail::draw::UniformMap<T>> {
  explicit Uniform(T low = 0, T high = 1);
};

/// Integers from `low` up to but not including `high`.
struct UniformInt : detail::Distribution<detail::draw::UniformIntMap> {
  UniformInt(std::int64_t low, std::int64_t high);
};

/// A normal distribution. Floats reach 6.3 standard deviations from the mean, and doubles 9.1.
template <detail::Real T = float>
struct Normal : detail::Distribution<detail::draw::NormalMap<T>> {
  explicit Normal(T mean = 0, T stddev = 1);
};

/// A normal distribution that is restricted to an interval. `mean` and `stddev` are those of the
/// unrestricted distribution. Constructing one takes microseconds, so keep it for many draws.
template <detail::Real T = float>
struct TruncatedNormal : detail::Distribution<detail::draw::TruncatedNormalMap<T>> {
  /// Within two standard deviations of the mean, as in TensorFlow.
  explicit TruncatedNormal(T mean = 0, T stddev = 1);
  /// From `low` to `high`. As in PyTorch, the bounds are values and not standard deviations. They
  /// may be infinite.
  TruncatedNormal(T mean, T stddev, T low, T high);
};

/// Bytes that are 1 with this probability, and otherwise 0. The probability is rounded to a
/// multiple of 2^-32.
struct Bernoulli : detail::Distribution<detail::draw::BernoulliMap> {
  explicit Bernoulli(double probability);
};

}  // namespace distinit
