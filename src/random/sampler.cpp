// `Sampler` says which samples of a data set belong to each leaf (micro-batch) of each step. The
// answer is computed from the seed alone, so it does not depend on the number of ranks.

#include <algorithm>
#include <bit>
#include <distinit/sampler.hpp>
#include <numeric>
#include <utility>

#include "support/fail.hpp"

namespace distinit {
namespace {

using detail::fail_input;

/// A random permutation of the numbers below `size`, which is computed and not stored. It is a
/// Feistel network on the next power of two, applied repeatedly until the result is in range. The
/// order may never change, since resumed runs depend on it.
class Permutation {
 public:
  Permutation(const RandomStream& stream, std::int64_t epoch, std::int64_t size)
      : source_(derive(stream.source(), detail::draw::Tag::epoch, epoch)),
        size_(size),
        bits_(std::max(least_bits, static_cast<int>(std::bit_width(size_ - 1)))) {}

  [[nodiscard]] std::int64_t operator()(std::uint64_t number) const {
    do {
      number = scramble(number);
    } while (number >= size_);
    return static_cast<std::int64_t>(number);
  }

 private:
  // Narrower halves or fewer rounds would leave pairs of samples measurably related.
  static constexpr int least_bits = 8;
  static constexpr std::uint64_t rounds = 8;

  [[nodiscard]] std::uint64_t scramble(std::uint64_t number) const {
    const auto lowest = [](int bits, std::uint64_t word) { return word & ~(~0ULL << bits); };
    int left_bits = bits_ / 2;
    int right_bits = bits_ - left_bits;
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const std::uint64_t right = lowest(right_bits, number);
      const auto noise = detail::draw::bits_at<std::uint32_t>(source_, round << 32 | right);
      // Unlike exclusive or, addition reaches the odd permutations too.
      number = right << left_bits | lowest(left_bits, (number >> right_bits) + noise);
      std::swap(left_bits, right_bits);
    }
    return number;
  }

  detail::draw::Source source_;
  std::uint64_t size_;
  int bits_;
};

void require_positive(std::string_view option, std::int64_t value) {
  if (value < 1) fail_input("Sampler: {} is {}; give 1 or more", option, value);
}

void require_below(std::string_view what, std::int64_t value, std::int64_t count) {
  if (value < 0 || value >= count) {
    fail_input("Sampler: there is no {} {}; give 0 to {}", what, value, count - 1);
  }
}

void require_not_negative(std::string_view what, std::int64_t value) {
  if (value < 0) fail_input("Sampler: there is no {} {}; count from 0", what, value);
}

}  // namespace

Sampler::Sampler(std::uint64_t master_seed, const SamplerOptions& options)
    : stream_(master_seed, options.purpose),
      samples_(options.samples),
      batch_size_(options.batch_size),
      leaves_(options.leaves),
      shuffle_(options.shuffle) {
  require_positive("samples", samples_);
  require_positive("batch_size", batch_size_);
  require_positive("leaves", leaves_);
}

std::int64_t Sampler::steps_per_epoch() const noexcept { return (samples_ - 1) / batch_size_ + 1; }

std::int64_t Sampler::epoch_of(std::int64_t step) const {
  require_not_negative("step", step);
  return step / steps_per_epoch();
}

std::int64_t Sampler::batch_size(std::int64_t step) const {
  require_not_negative("step", step);
  return std::min(batch_size_, samples_ - step % steps_per_epoch() * batch_size_);
}

std::vector<std::int64_t> Sampler::samples(std::int64_t step, int leaf) const {
  require_below("leaf", leaf, leaves_);
  const std::int64_t least_per_leaf = batch_size(step) / leaves_;
  const std::int64_t longer_leaves = batch_size(step) % leaves_;
  std::vector<std::int64_t> positions(least_per_leaf + (leaf < longer_leaves ? 1 : 0));
  const std::int64_t in_step = leaf * least_per_leaf + std::min<std::int64_t>(leaf, longer_leaves);
  std::iota(positions.begin(), positions.end(), step % steps_per_epoch() * batch_size_ + in_step);
  if (shuffle_) {
    std::ranges::transform(positions, positions.begin(),
                           Permutation(stream_, epoch_of(step), samples_));
  }
  return positions;
}

std::int64_t Sampler::sample_at(std::int64_t epoch, std::int64_t position) const {
  require_not_negative("epoch", epoch);
  require_below("position", position, samples_);
  return shuffle_ ? Permutation(stream_, epoch, samples_)(position) : position;
}

}  // namespace distinit
