#include <algorithm>
#include <distinit/sum.hpp>
#include <optional>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/route.hpp"
#include "reduce/summable.hpp"

namespace distinit::detail::cuda {
namespace {

/// Hands the values to the CPU's sums.
template <Summable T>
class HostRoute final : public Route {
 public:
  HostRoute(const Group& group, SumShape shape)
      : group_(group), dist_(group.job()), shape_(shape) {}

  void add(int leaf, std::span<const DeviceInput> values, cudaStream_t stream) override {
    TreeSum<T>& sum = host_sum();
    T* next = staging_.data();
    for (const DeviceInput& tensor : values) {
      if (tensor.data == nullptr) {
        std::fill_n(next, tensor.elements, T{});
      } else {
        queue_copy(dist_, next, tensor.data, tensor.elements * sizeof(T), stream);
      }
      next += tensor.elements;
    }
    wait_for_copies(dist_, stream);
    sum.add(leaf, std::span<const T>(staging_));
  }

  void reserve() override {}

  void finish(std::span<const DeviceOutput> totals, cudaStream_t stream) override {
    TreeSum<T>& sum = host_sum();
    sum.finish(std::span(staging_));
    const T* next = staging_.data();
    for (const DeviceOutput& tensor : totals) {
      queue_copy(dist_, tensor.data, next, tensor.elements * sizeof(T), stream);
      next += tensor.elements;
    }
    wait_for_copies(dist_, stream);
  }

  void sum_in_place(void* values, cudaStream_t stream) override {
    staging_.resize(std::min(shape_.elements, piece_elements));
    for (std::size_t first = 0; first < shape_.elements; first += piece_elements) {
      const auto piece =
          std::span(staging_).first(std::min(piece_elements, shape_.elements - first));
      T* const place = static_cast<T*>(values) + first;
      queue_copy(dist_, piece.data(), place, piece.size_bytes(), stream);
      wait_for_copies(dist_, stream);
      allreduce_sum(group_, piece, name);
      queue_copy(dist_, place, piece.data(), piece.size_bytes(), stream);
      wait_for_copies(dist_, stream);
    }
  }

  void reset() noexcept override {
    if (sum_) sum_->reset();
  }

 private:
  static constexpr std::string_view name = "a device sum's way through the host";
  static constexpr std::size_t piece_elements = (std::size_t{16} << 20U) / sizeof(T);

  TreeSum<T>& host_sum() {
    staging_.resize(shape_.elements);
    if (!sum_) sum_.emplace(group_, shape_.leaves, shape_.elements, name);
    return *sum_;
  }

  Group group_;
  Context dist_;
  SumShape shape_;
  std::vector<T> staging_;
  std::optional<TreeSum<T>> sum_;
};

}  // namespace

std::unique_ptr<Route> route_by_host(const Group& group, SumShape shape) {
  return with_summable(shape.dtype, [&]<class T>(T /*value*/) -> std::unique_ptr<Route> {
    return std::make_unique<HostRoute<T>>(group, shape);
  });
}

}  // namespace distinit::detail::cuda
