#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/core.hpp>
#include <distinit/sharded_sum.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/call.hpp"
#include "reduce/partial.hpp"

namespace distinit::detail {

/// The implementation of `ShardedSum` for any element type, in C++ and Python.
///
/// A rank adds every leaf of its own shard, so its partial sums are those of a job of one rank: a
/// stack with one entry for each complete subtree of the leaves so far. The bottom of that stack is
/// the caller's buffer. A round's leaves are merged with the stack in one pass over memory.
///
/// This class works in host memory. `device::ShardedSum` overrides the functions that touch memory.
/// A `stream` is a CUDA stream, which the host ignores.
class AnyShardedSum {
 public:
  AnyShardedSum(const Group& group, DType dtype, int leaves, std::size_t elements, Label label);
  AnyShardedSum(const AnyShardedSum&) = delete;
  AnyShardedSum& operator=(const AnyShardedSum&) = delete;
  virtual ~AnyShardedSum() = default;

  [[nodiscard]] int rounds() const noexcept { return (leaves_ - 1) / ranks_ + 1; }
  [[nodiscard]] std::optional<int> my_leaf(int round) const noexcept;
  [[nodiscard]] Shard my_shard() const noexcept;

  /// `values` have the sum's type, and `shard` has its wide type.
  void add_round(int round, Values values, Values shard, void* stream);

 protected:
  /// Says why the sum cannot use these buffers' memory, or returns an empty text.
  [[nodiscard]] virtual std::string memory_problem(const Values& values, const Values& shard);
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes);
  /// Collective. An alltoall whose result has exactly the size of `received`.
  virtual void exchange(const Values& values, std::span<const std::size_t> counts,
                        std::span<std::byte> received, void* stream);
  /// Runs or queues one merge. `addition` is the stack program for its inputs.
  virtual void merge(const Merge& merge, const Addition& addition, void* stream);
  /// Returns once all merges have finished.
  virtual void wait_for_merges(void* /*stream*/) {}

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] Label label() const { return label_.get(); }

 private:
  [[nodiscard]] std::string problem_with(int round, const Values& values, const Values& shard);
  /// Collective. Checks the call, and returns by rank whether it has passed any values.
  [[nodiscard]] std::vector<std::uint8_t> open_round(int round, const Values& values,
                                                     const Values& shard);
  /// Merges the consecutive leaves `arrived` with the stack, whose bottom is `shard`.
  void push(std::span<const Partial> arrived, Address shard, void* stream);
  /// The address of the stack's entry at `depth`, which is allocated at its first use.
  [[nodiscard]] Address entry_at(std::size_t depth, Address shard);

  Group group_;
  int rank_;
  int ranks_;
  DType dtype_;
  int leaves_;
  std::size_t elements_;
  StoredLabel label_;

  int next_round_ = 0;
  /// The stack's entries above the bottom. They are freed after the last round.
  std::vector<std::shared_ptr<void>> upper_entries_;
};

}  // namespace distinit::detail
