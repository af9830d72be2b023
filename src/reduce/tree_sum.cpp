// The public `TreeSum<T>`, which forwards each call to the type-erased `HostTreeSum`.

#include <distinit/sum.hpp>

#include "reduce/host_tree_sum.hpp"
#include "support/fail.hpp"

namespace distinit {

LeafRange leaves_of(const Group& group, int leaves) {
  if (leaves < 1) detail::fail_input("a sum cannot have {} leaves; use 1 or more", leaves);
  detail::require_member(group);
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
    : sum_(std::make_shared<detail::HostTreeSum>(group, dtype_of<T>(), leaves, sizes, label)) {}

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return sum_->own_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values) {
  sum_->add(leaf, std::span(&values, 1), /*may_be_empty=*/false);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors) {
  sum_->add(leaf, tensors, /*may_be_empty=*/true);
}

template <Summable T>
void TreeSum<T>::finish(std::span<T> total) {
  sum_->finish(std::span(&total, 1), detail::Mode::blocking).wait();
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals) {
  sum_->finish(totals, detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<T> total) {
  return sum_->finish(std::span(&total, 1), detail::Mode::async);
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<const std::span<T>> totals) {
  return sum_->finish(totals, detail::Mode::async);
}

template <Summable T>
void TreeSum<T>::finish_scatter(std::vector<T>& shard) {
  sum_->finish_scatter(detail::result_in(shard), detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_scatter_async(std::vector<T>& shard) {
  return sum_->finish_scatter(detail::result_in(shard), detail::Mode::async);
}

template <Summable T>
void TreeSum<T>::reset() noexcept {
  sum_->reset();
}

template class TreeSum<float>;
template class TreeSum<double>;
template class TreeSum<Float16>;
template class TreeSum<BFloat16>;

}  // namespace distinit
