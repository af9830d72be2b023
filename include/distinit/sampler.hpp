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

/// Assigns samples to the leaves (micro-batches) of each step. It shuffles the whole data set once
/// for each epoch, and cuts that order into steps and leaves. An epoch has every sample exactly
/// once, so its last step may be short. Steps count from 0 through all epochs.
///
/// A sampler does not depend on the ranks, and has no state. You can ask for any step at any time
/// and from any thread, in constant memory. No call communicates. An argument out of range throws.
class Sampler {
 public:
  Sampler(const Context& dist, const SamplerOptions& options);
  Sampler(std::uint64_t master_seed, const SamplerOptions& options);

  [[nodiscard]] std::int64_t steps_per_epoch() const noexcept;
  /// Steps and epochs count from 0.
  [[nodiscard]] std::int64_t epoch_of(std::int64_t step) const;

  /// The number of samples in all leaves of `step`. Divide the step's sum by it to get a mean.
  [[nodiscard]] std::int64_t batch_size(std::int64_t step) const;

  /// The indices of one leaf's samples. The leaves of a step differ in size by at most one, so in a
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
