#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/draw.hpp>
#include <distinit/distributions.hpp>
#include <iterator>
#include <span>
#include <string_view>

namespace distinit {

class Context;

namespace detail::draw {

// Compiled in the library for each map, so that the caller's flags cannot change a value.

template <class Map>
typename Map::Value value_at(Source source, std::uint64_t position, const Map& map) noexcept;

template <class Map>
void fill(Source source, std::uint64_t position, const Map& map,
          std::span<typename Map::Value> values) noexcept;

}  // namespace detail::draw

/// A sequence of 2^64 random draws, determined by the master seed and the stream's name. The draws
/// are the same under any compiler, on any CPU, in a CUDA kernel and in every later release.
///
///     RandomStream(dist, "weights").fill(weights, Normal(0.0F, 0.02F));
///     RandomStream(dist, "dropout").for_leaf(step, leaf).fill(mask, Bernoulli(0.9));
///
/// A stream is a value of 24 bytes. Constructing it again gives the same draws again, so a
/// checkpoint need not save it. Each draw takes one position, whatever its distribution. No call
/// communicates or throws.
class RandomStream {
 public:
  /// The stream for `purpose` that all ranks share.
  RandomStream(const Context& dist, std::string_view purpose) noexcept;
  RandomStream(std::uint64_t master_seed, std::string_view purpose) noexcept;

  // Each of the next four gives an independent stream, at position 0. They can be chained.

  /// For one micro-batch, whichever rank computes it.
  [[nodiscard]] DISTINIT_HOST_DEVICE RandomStream for_leaf(std::uint64_t step,
                                                           std::uint64_t leaf) const noexcept {
    return child(Tag::step, step).child(Tag::leaf, leaf);
  }

  /// For one sample, whichever micro-batch holds it. `step` may also be the number of an epoch.
  [[nodiscard]] DISTINIT_HOST_DEVICE RandomStream for_sample(std::uint64_t step,
                                                             std::uint64_t sample) const noexcept {
    return child(Tag::step, step).child(Tag::sample, sample);
  }

  /// For an operation that has a seed of its own, as in TensorFlow.
  [[nodiscard]] DISTINIT_HOST_DEVICE RandomStream for_seed(std::uint64_t seed) const noexcept {
    return child(Tag::seed, seed);
  }

  /// For one rank. A result that uses this stream depends on the number of ranks.
  [[nodiscard]] DISTINIT_HOST_DEVICE RandomStream for_rank(int rank) const noexcept {
    return child(Tag::rank, static_cast<std::uint64_t>(rank));
  }

  /// The number of the next draw.
  [[nodiscard]] DISTINIT_HOST_DEVICE std::uint64_t position() const noexcept { return position_; }
  /// Makes `position` the next draw, in constant time.
  DISTINIT_HOST_DEVICE void seek(std::uint64_t position) noexcept { position_ = position; }
  /// Skips draws, in constant time.
  DISTINIT_HOST_DEVICE void discard(std::uint64_t draws) noexcept { position_ += draws; }

  /// The value that `fill` would write to element `ahead`. Takes constant time, and does not change
  /// the position.
  template <class Map>
  [[nodiscard]] DISTINIT_HOST_DEVICE typename Map::Value peek(
      std::uint64_t ahead, const detail::Distribution<Map>& distribution) const noexcept {
#ifdef __CUDA_ARCH__
    return distribution.map(detail::draw::bits_at<typename Map::Bits>(source_, position_ + ahead));
#else
    return detail::draw::value_at(source_, position_ + ahead, distribution.map);
#endif
  }

  /// One value of a distribution.
  template <class Map>
  [[nodiscard]] DISTINIT_HOST_DEVICE typename Map::Value draw(
      const detail::Distribution<Map>& distribution) noexcept {
    const auto value = peek(0, distribution);
    ++position_;
    return value;
  }

  /// The same values as one `draw` for each element, many times faster.
  template <class Map>
  void fill(std::span<typename Map::Value> values,
            const detail::Distribution<Map>& distribution) noexcept {
    detail::draw::fill(source_, position_, distribution.map, values);
    position_ += values.size();
  }

  /// Puts `items` in a uniformly random order. Takes one position for each item.
  template <class Range>
    requires std::random_access_iterator<decltype(std::ranges::begin(std::declval<Range&>()))>
  void shuffle(Range&& items) {
    const auto first = std::ranges::begin(items);
    const auto count = std::ranges::distance(items);
    using Index = std::remove_const_t<decltype(count)>;
    for (Index i = 0; i < count; ++i) {
      const auto bits = detail::draw::bits_at<detail::draw::Block>(source_, position_++);
      const auto other = detail::draw::below(static_cast<std::uint64_t>(i) + 1, bits);
      std::ranges::iter_swap(first + i, first + static_cast<Index>(other));
    }
  }

  // A stream is also a uniform random bit generator for the standard library. Note that the
  // distributions of <random> give different values in different standard libraries.
  using result_type = std::uint64_t;
  [[nodiscard]] DISTINIT_HOST_DEVICE static constexpr result_type min() noexcept { return 0; }
  [[nodiscard]] DISTINIT_HOST_DEVICE static constexpr result_type max() noexcept { return ~min(); }

  /// 64 random bits, such as a seed for another library's generator.
  DISTINIT_HOST_DEVICE result_type operator()() noexcept {
    return detail::draw::bits_at<result_type>(source_, position_++);
  }

  /// Not part of the public API.
  [[nodiscard]] DISTINIT_HOST_DEVICE detail::draw::Source source() const noexcept {
    return source_;
  }

 private:
  using Tag = detail::draw::Tag;

  DISTINIT_HOST_DEVICE explicit RandomStream(detail::draw::Source source) noexcept
      : source_(source) {}

  [[nodiscard]] DISTINIT_HOST_DEVICE RandomStream child(Tag tag,
                                                        std::uint64_t number) const noexcept {
    return RandomStream(detail::draw::derive(source_, tag, number));
  }

  detail::draw::Source source_;
  std::uint64_t position_ = 0;
};

}  // namespace distinit
