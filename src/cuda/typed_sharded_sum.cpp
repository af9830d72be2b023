// The public `cuda::ShardedSum<T>`, which forwards each call to `device::ShardedSum`.

#include <distinit/cuda.hpp>

#include "device/sharded_sum.hpp"

namespace distinit::cuda {

template <Summable T>
ShardedSum<T>::ShardedSum(const Group& group, int leaves, std::size_t elements, Label label)
    : sum_(std::make_shared<detail::device::ShardedSum>(group, dtype_of<T>(), leaves, elements,
                                                        label)) {}

template <Summable T>
int ShardedSum<T>::rounds() const noexcept {
  return sum_->rounds();
}

template <Summable T>
std::optional<int> ShardedSum<T>::my_leaf(int round) const noexcept {
  return sum_->my_leaf(round);
}

template <Summable T>
Shard ShardedSum<T>::my_shard() const noexcept {
  return sum_->my_shard();
}

template <Summable T>
void ShardedSum<T>::add_round(int round, std::span<const T> values, std::span<SumOf<T>> shard,
                              cudaStream_t stream) {
  sum_->add_round(round, detail::values_of(values), detail::values_of(shard), stream);
}

template class ShardedSum<float>;
template class ShardedSum<double>;
template class ShardedSum<Float16>;
template class ShardedSum<BFloat16>;

}  // namespace distinit::cuda
