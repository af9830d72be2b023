#include <distinit/cuda.hpp>

#include "device/tree_sum.hpp"

// The public `cuda::TreeSum<T>`, which forwards each call to the type-erased `device::TreeSum`.

namespace distinit::cuda {

using detail::Mode;

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::size_t elements, Label label)
    : TreeSum(group, leaves, std::span<const std::size_t>(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
    : sum_(std::make_shared<detail::device::TreeSum>(group, dtype_of<T>(), leaves, sizes, label)) {}

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return sum_->own_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values, cudaStream_t stream) {
  sum_->add(leaf, std::span(&values, 1), /*may_be_empty=*/false, stream);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors, cudaStream_t stream) {
  sum_->add(leaf, tensors, /*may_be_empty=*/true, stream);
}

template <Summable T>
void TreeSum<T>::finish(std::span<T> total, cudaStream_t stream) {
  finish(std::span<const std::span<T>>(&total, 1), stream);
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals, cudaStream_t stream) {
  sum_->finish(totals, Mode::blocking, stream).wait();
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<T> total, cudaStream_t stream) {
  return finish_async(std::span<const std::span<T>>(&total, 1), stream);
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<const std::span<T>> totals, cudaStream_t stream) {
  return sum_->finish(totals, Mode::async, stream);
}

template <Summable T>
void TreeSum<T>::finish_scatter(std::span<T> shard, cudaStream_t stream) {
  sum_->finish_scatter({std::as_writable_bytes(shard)}, stream, Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_scatter_async(std::span<T> shard, cudaStream_t stream) {
  return sum_->finish_scatter({std::as_writable_bytes(shard)}, stream, Mode::async);
}

template <Summable T>
void TreeSum<T>::reset() noexcept {
  sum_->reset();
}

template class TreeSum<float>;
template class TreeSum<double>;
template class TreeSum<Float16>;
template class TreeSum<BFloat16>;

}  // namespace distinit::cuda
