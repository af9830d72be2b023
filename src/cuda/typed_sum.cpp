#include <distinit/cuda.hpp>

#include "device/tree_sum.hpp"

namespace distinit::cuda {
namespace {

using detail::Mode;

template <class T>
std::vector<detail::device::Output> outputs_of(std::span<const std::span<T>> totals) {
  std::vector<detail::device::Output> outputs;
  outputs.reserve(totals.size());
  for (const std::span<T> total : totals) outputs.push_back({total.data(), total.size()});
  return outputs;
}

}  // namespace

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::size_t elements, Label label)
    : TreeSum(group, leaves, std::span<const std::size_t>(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
    : sum_(std::make_shared<detail::device::TreeSum>(group, dtype_of<T>(), leaves, sizes, label)) {}

template <Summable T>
TreeSum<T>::TreeSum(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>& TreeSum<T>::operator=(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>::~TreeSum() = default;

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return sum_->own_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values, cudaStream_t stream) {
  const detail::device::Input input{values.data(), values.size()};
  sum_->add(leaf, {&input, 1}, stream);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors, cudaStream_t stream) {
  const std::span<const std::size_t> sizes = sum_->sizes();
  std::vector<detail::device::Input> inputs(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].empty()) {
      inputs[i] = {tensors[i].data(), tensors[i].size()};
    } else if (i < sizes.size()) {
      inputs[i].elements = sizes[i];
    }
  }
  sum_->add(leaf, inputs, stream);
}

template <Summable T>
void TreeSum<T>::finish(std::span<T> total, cudaStream_t stream) {
  finish(std::span<const std::span<T>>(&total, 1), stream);
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals, cudaStream_t stream) {
  sum_->finish(outputs_of(totals), stream, Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<T> total, cudaStream_t stream) {
  return finish_async(std::span<const std::span<T>>(&total, 1), stream);
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<const std::span<T>> totals, cudaStream_t stream) {
  return sum_->finish(outputs_of(totals), stream, Mode::async);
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
