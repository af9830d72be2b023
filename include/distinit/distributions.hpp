#pragma once

#include <concepts>
#include <cstdint>
#include <distinit/detail/draw.hpp>

// What a RandomStream can draw. Each distribution is a small value without state: make it on the
// host, where a bad parameter throws, then use it there or pass it to a CUDA kernel.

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

/// From `low` up to but not including `high`.
template <detail::Real T = float>
struct Uniform : detail::Distribution<detail::draw::UniformMap<T>> {
  explicit Uniform(T low = 0, T high = 1);
};

/// Integers from `low` up to but not including `high`.
struct UniformInt : detail::Distribution<detail::draw::UniformIntMap> {
  UniformInt(std::int64_t low, std::int64_t high);
};

/// Floats reach 6.3 standard deviations, doubles 9.1.
template <detail::Real T = float>
struct Normal : detail::Distribution<detail::draw::NormalMap<T>> {
  explicit Normal(T mean = 0, T stddev = 1);
};

/// A normal distribution, given that the value lies within bounds. `mean` and `stddev` are those
/// before the cut. Making one takes microseconds, so keep it for many draws.
template <detail::Real T = float>
struct TruncatedNormal : detail::Distribution<detail::draw::TruncatedNormalMap<T>> {
  /// Within two standard deviations of the mean, as in TensorFlow.
  explicit TruncatedNormal(T mean = 0, T stddev = 1);
  /// From `low` to `high`, which are values as in PyTorch, and may be infinite.
  TruncatedNormal(T mean, T stddev, T low, T high);
};

/// The byte 1 with this probability, rounded to a multiple of 2^-32, else 0.
struct Bernoulli : detail::Distribution<detail::draw::BernoulliMap> {
  explicit Bernoulli(double probability);
};

}  // namespace distinit
