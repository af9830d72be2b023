#include <distinit/cuda.hpp>

#include "cuda/sum.hpp"

namespace distinit::cuda {

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::size_t elements, Label label)
    : TreeSum(group, leaves, std::span<const std::size_t>(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
    : sum_(detail::cuda::make_tree_sum(group, dtype_of<T>(), leaves, sizes, label)) {}

template <Summable T>
TreeSum<T>::TreeSum(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>& TreeSum<T>::operator=(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>::~TreeSum() = default;

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return sum_->my_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values, cudaStream_t stream) {
  const detail::DeviceInput input{values.data(), values.size()};
  sum_->add(leaf, {&input, 1}, stream);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors, cudaStream_t stream) {
  const std::span<const std::size_t> sizes = sum_->sizes();
  std::vector<detail::DeviceInput> inputs(tensors.size());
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
  std::vector<detail::DeviceOutput> outputs;
  outputs.reserve(totals.size());
  for (const std::span<T> total : totals) outputs.push_back({total.data(), total.size()});
  sum_->finish(outputs, stream);
}

template <Summable T>
void TreeSum<T>::reset() noexcept {
  sum_->reset();
}

template class TreeSum<float>;
template class TreeSum<double>;
template class TreeSum<Float16>;
template class TreeSum<BFloat16>;

void allreduce_sum(const Context& group, std::span<float> values, cudaStream_t stream,
                   Label label) {
  detail::cuda::sum_in_place(group, DType::float32, {values.data(), values.size()}, stream, label);
}

void allreduce_sum(const Context& group, std::span<double> values, cudaStream_t stream,
                   Label label) {
  detail::cuda::sum_in_place(group, DType::float64, {values.data(), values.size()}, stream, label);
}

void allreduce_sum(const Context& group, std::span<Float16> values, cudaStream_t stream,
                   Label label) {
  detail::cuda::sum_in_place(group, DType::float16, {values.data(), values.size()}, stream, label);
}

void allreduce_sum(const Context& group, std::span<BFloat16> values, cudaStream_t stream,
                   Label label) {
  detail::cuda::sum_in_place(group, DType::bfloat16, {values.data(), values.size()}, stream, label);
}

}  // namespace distinit::cuda
