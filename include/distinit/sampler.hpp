#pragma once

#include <cstdint>
#include <distinit/detail/abi.hpp>
#include <distinit/random.hpp>
#include <string_view>
#include <vector>

namespace distinit {

struct SamplerOptions {
  /// The size of the data set.
  std::int64_t samples = 0;
  /// The samples of one step, over all ranks.
  std::int64_t batch_size = 0;
  /// The micro-batches of one step, as in `TreeSum`.
  int leaves = 1;
  /// Off keeps the data set's order, as for validation.
  bool shuffle = true;
  /// Samplers with different purposes shuffle independently.
  std::string_view purpose = "samples";
};

/// Says which samples each leaf of each step trains on: one shuffle of the whole data set for each
/// epoch, cut into steps and leaves. An epoch has every sample exactly once, and its last step may
/// be short. Steps count from 0 through all epochs.
///
/// A sampler knows no ranks and has no state, so any step can be asked for at any time, from any
/// thread, in constant memory. No call communicates. An argument out of range throws.
class Sampler {
 public:
  Sampler(const Context& dist, const SamplerOptions& options);
  Sampler(std::uint64_t master_seed, const SamplerOptions& options);

  [[nodiscard]] std::int64_t steps_per_epoch() const noexcept;
  /// Steps and epochs count from 0.
  [[nodiscard]] std::int64_t epoch_of(std::int64_t step) const;

  /// How many samples all leaves of `step` hold together: what to divide their sum by.
  [[nodiscard]] std::int64_t batch_size(std::int64_t step) const;

  /// The numbers of one leaf's samples. The leaves of a step differ in size by one at most, so in a
  /// short step some may be empty.
  [[nodiscard]] DISTINIT_VECTOR_ABI std::vector<std::int64_t> samples(std::int64_t step,
                                                                      int leaf) const;

  /// The sample that comes at `position` in the order of `epoch`.
  [[nodiscard]] std::int64_t sample_at(std::int64_t epoch, std::int64_t position) const;

 private:
  RandomStream stream_;
  std::int64_t samples_;
  std::int64_t batch_size_;
  int leaves_;
  bool shuffle_;
};

}  // namespace distinit
