#pragma once

#include <atomic>
#include <distinit/sum.hpp>
#include <memory>
#include <vector>

#include "reduce/kernels.hpp"
#include "reduce/leaf_ledger.hpp"
#include "reduce/leaf_stack.hpp"
#include "reduce/reducer.hpp"
#include "reduce/scatter.hpp"
#include "support/fail.hpp"

namespace distinit::detail {

/// What a `TreeSum` shares with the operation that finishes it.
template <Summable T>
class TreeSumState : public std::enable_shared_from_this<TreeSumState<T>> {
 public:
  TreeSumState(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
      : group_(group),
        ledger_(group, leaves, sizes, label),
        stack_(leaves),
        reducer_(channel_of(group), leaves) {
    clear();
  }

  [[nodiscard]] LeafRange own_leaves() const { return ledger_.own_leaves(); }

  void add(int leaf, std::span<const std::span<const T>> tensors, bool may_be_empty) {
    refuse_while_finishing("TreeSum::add");
    ledger_.check_leaf(leaf, tensors, may_be_empty);
    stack_.push(leaf);
    std::size_t offset = 0;
    for (std::size_t i = 0; const std::size_t size : ledger_.sizes()) {
      const std::span<const T> tensor = tensors[i++];
      stack_.add(reduction_, tensor.empty() ? nullptr : tensor.data(), size, offset);
      offset += size * sizeof(W);
    }
    ledger_.count_leaf();
  }

  Work finish(std::span<const std::span<T>> totals, Mode mode) {
    constexpr std::string_view kind = "TreeSum::finish";
    refuse_while_finishing(kind);
    const std::string problem = ledger_.finish_problem(totals);
    return Channel::start(group_, ledger_.call(kind, dtype_of<T>(), problem), mode,
                          [&](Channel& channel, const Call& call) {
                            totals_.assign(totals.begin(), totals.end());
                            return sum_totals(Finishing(*this), channel, call);
                          });
  }

  Work finish_scatter(Result shard, Mode mode) {
    constexpr std::string_view kind = "TreeSum::finish_scatter";
    refuse_while_finishing(kind);
    const std::string problem = ledger_.missing_leaf(kind);
    return Channel::start(group_, ledger_.call(kind, dtype_of<T>(), problem), mode,
                          [&](Channel& channel, const Call& call) {
                            return sum_shard(Finishing(*this), channel, call, shard);
                          });
  }

  void reset() noexcept {
    if (!is_finishing_) clear();
  }

 private:
  using W = Wide<T>;

  /// A task's hold on the sum, which may outlive the `TreeSum`.
  class Finishing {
   public:
    explicit Finishing(TreeSumState& state) : state_(state.shared_from_this()) {
      state.is_finishing_ = true;
    }
    Finishing(Finishing&&) noexcept = default;
    ~Finishing() {
      if (state_) state_->is_finishing_ = false;
    }

   private:
    std::shared_ptr<TreeSumState> state_;
  };

  void refuse_while_finishing(std::string_view kind) const {
    if (!is_finishing_) return;
    channel_of(group_).progress().check_caller(kind);
    refuse_call("{} was called while the sum is being finished; wait for its Work first", kind);
  }

  void clear() noexcept {
    stack_.reset(ledger_.elements() * sizeof(W));
    ledger_.reset();
  }

  /// A large tensor is summed straight into its total. Small neighbours travel together.
  Task sum_totals(Finishing /*hold*/, Channel& channel, const Call& call) {
    co_await channel.open(call);
    std::size_t offset = 0;
    for (std::span<const std::span<T>> rest = totals_; !rest.empty();) {
      const bool is_direct = goes_direct(rest.front());
      std::size_t tensors = 1;
      std::size_t count = rest.front().size();
      while (!is_direct && tensors < rest.size() && !goes_direct(rest[tensors]))
        count += rest[tensors++].size();

      void* const total = is_direct ? static_cast<void*>(rest.front().data())
                                    : stack_.bottom() + offset * sizeof(W);
      co_await reducer_.run(reduction_, stack_.partials(), offset, static_cast<std::byte*>(total),
                            count);
      if (!is_direct) copy_out(static_cast<const W*>(total), rest.first(tensors));
      offset += count;
      rest = rest.subspan(tensors);
    }
    clear();
  }

  [[nodiscard]] bool goes_direct(std::span<T> total) const {
    constexpr std::size_t large_bytes = std::size_t{4} << 20U;
    return std::is_same_v<T, W> && (totals_.size() == 1 || total.size_bytes() >= large_bytes);
  }

  static void copy_out(const W* wide, std::span<const std::span<T>> totals) {
    for (const std::span<T> total : totals) {
      narrow(wide, total.data(), total.size());
      wide += total.size();
    }
  }

  Task sum_shard(Finishing /*hold*/, Channel& channel, const Call& call, Result shard) {
    const ScatteredSum sum{reduction_,        stack_.leaves(),    stack_.partials(),
                           /*are_wide=*/true, ledger_.elements(), /*row=*/1,         shard};
    co_await reduce_scatter(channel, call, sum);
    clear();
  }

  Group group_;
  LeafLedger ledger_;
  Reduction reduction_{dtype_of<T>(), Op::sum};
  LeafStack stack_;
  Reducer reducer_;
  std::vector<std::span<T>> totals_;
  std::atomic<bool> is_finishing_ = false;
};

}  // namespace distinit::detail
