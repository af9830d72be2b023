#include <distinit/sum.hpp>

#include "reduce/tree_sum_state.hpp"

namespace distinit {

LeafRange leaves_of(const Group& group, int leaves) {
  if (leaves < 1) detail::fail_input("a sum cannot have {} leaves; use 1 or more", leaves);
  const detail::LeafSpan own = detail::owned_leaves(leaves, group.size(), group.rank());
  if (group.channel() && group.size() > 1)
    group.channel()->progress().activity().note_share(own.last - own.first);
  return LeafRange(own.first, own.last);
}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::size_t elements, Label label)
    : TreeSum(group, leaves, std::span(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
    : state_(std::make_shared<detail::TreeSumState<T>>(group, leaves, sizes, label)) {}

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
  state_->finish({&total, 1}, detail::Mode::blocking).wait();
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals) {
  state_->finish(totals, detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<T> total) {
  return state_->finish({&total, 1}, detail::Mode::async);
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<const std::span<T>> totals) {
  return state_->finish(totals, detail::Mode::async);
}

template <Summable T>
void TreeSum<T>::finish_scatter(std::vector<T>& shard) {
  state_->finish_scatter(detail::result_in(shard), detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_scatter_async(std::vector<T>& shard) {
  return state_->finish_scatter(detail::result_in(shard), detail::Mode::async);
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
