#include <distinit/sum.hpp>

#include "collective/job.hpp"
#include "reduce/leaf_ledger.hpp"
#include "reduce/leaf_stack.hpp"
#include "reduce/reducer.hpp"
#include "support/fail.hpp"

namespace distinit {

LeafRange leaves_of(const Context& dist, int leaves) {
  if (leaves < 1) detail::fail_input("a sum cannot have {} leaves; use 1 or more", leaves);
  const detail::LeafSpan own = detail::owned_leaves(leaves, dist.size(), dist.rank());
  return LeafRange(own.first, own.last);
}

template <Summable T>
class TreeSum<T>::State {
 public:
  State(const Context& dist, int leaves, std::span<const std::size_t> sizes, Label label)
      : channel_(detail::channel_of(dist)),
        ledger_(dist, leaves, sizes, label),
        stack_(leaves, sizes),
        reducer_(channel_, leaves) {}

  [[nodiscard]] LeafRange own_leaves() const { return ledger_.own_leaves(); }

  void add(int leaf, std::span<const std::span<const T>> tensors, bool may_be_empty) {
    ledger_.check_leaf(leaf, tensors, may_be_empty);
    stack_.push(leaf, tensors);
    ledger_.count_leaf();
  }

  void finish(std::span<const std::span<T>> totals) {
    const auto collective = channel_.enter(
        ledger_.call("TreeSum::finish", dtype_of<T>(), ledger_.finish_problem(totals)));
    sum_into(totals);
    reset();
  }

  void reset() noexcept {
    stack_.clear();
    ledger_.reset();
  }

 private:
  using W = detail::Wide<T>;

  /// A large tensor is summed straight into its total. Small neighbours travel together.
  void sum_into(std::span<const std::span<T>> totals) {
    if constexpr (std::is_same_v<T, W>) {
      constexpr std::size_t large_bytes = std::size_t{4} << 20U;
      std::size_t offset = 0;
      std::size_t waiting = 0;
      for (std::size_t i = 0; i < totals.size(); ++i) {
        if (totals.size() > 1 && totals[i].size_bytes() < large_bytes) continue;
        offset += sum_together(totals.subspan(waiting, i - waiting), offset);
        reducer_.run<W>(stack_.partials(offset), totals[i].data(), totals[i].size());
        offset += totals[i].size();
        waiting = i + 1;
      }
      sum_together(totals.subspan(waiting), offset);
    } else {
      sum_together(totals, 0);
    }
  }

  /// Sums the tensors that start at `offset` within the stack, and copies them out. Returns the
  /// number of their elements.
  std::size_t sum_together(std::span<const std::span<T>> totals, std::size_t offset) {
    std::size_t count = 0;
    for (const std::span<T> total : totals) count += total.size();
    if (count == 0) return 0;
    W* wide = stack_.bottom() + offset;
    reducer_.run<W>(stack_.partials(offset), wide, count);
    for (const std::span<T> total : totals) {
      detail::narrow(wide, total.data(), total.size());
      wide += total.size();
    }
    return count;
  }

  detail::Channel& channel_;
  detail::LeafLedger ledger_;
  detail::LeafStack<T> stack_;
  detail::Reducer reducer_;
};

template <Summable T>
TreeSum<T>::TreeSum(const Context& dist, int leaves, std::size_t elements, Label label)
    : TreeSum(dist, leaves, std::span(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Context& dist, int leaves, std::span<const std::size_t> sizes,
                    Label label)
    : state_(std::make_unique<State>(dist, leaves, sizes, label)) {}

template <Summable T>
TreeSum<T>::TreeSum(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>& TreeSum<T>::operator=(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>::~TreeSum() = default;

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return state_->own_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values) {
  state_->add(leaf, {&values, 1}, /*may_be_empty=*/false);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors) {
  state_->add(leaf, tensors, /*may_be_empty=*/true);
}

template <Summable T>
void TreeSum<T>::finish(std::span<T> total) {
  state_->finish({&total, 1});
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals) {
  state_->finish(totals);
}

template <Summable T>
void TreeSum<T>::reset() noexcept {
  state_->reset();
}

template class TreeSum<float>;
template class TreeSum<double>;
template class TreeSum<Float16>;
template class TreeSum<BFloat16>;

}  // namespace distinit
