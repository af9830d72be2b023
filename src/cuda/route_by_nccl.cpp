#include <algorithm>
#include <distinit/cuda.hpp>

#include "cuda/chain.hpp"
#include "cuda/device.hpp"
#include "cuda/exchange.hpp"
#include "cuda/route.hpp"
#include "cuda/status.hpp"
#include "reduce/tree.hpp"

namespace distinit::detail::cuda {
namespace {

/// Keeps the calls of one sum in order, though each may come with another stream.
class StreamOrder {
 public:
  StreamOrder() = default;
  StreamOrder(const StreamOrder&) = delete;
  StreamOrder& operator=(const StreamOrder&) = delete;

  ~StreamOrder() {
    const auto destroy = [](void* event) {
      return cudaEventDestroy(static_cast<cudaEvent_t>(event));
    };
    if (event_ != nullptr) release_on(ordinal_, destroy, event_);
  }

  void after_earlier_calls(cudaStream_t stream) const {
    if (event_ != nullptr) check(cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent");
  }

  void before_later_calls(cudaStream_t stream) {
    if (event_ == nullptr) {
      check(cudaGetDevice(&ordinal_), "cudaGetDevice");
      check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    }
    check(cudaEventRecord(event_, stream), "cudaEventRecord");
  }

 private:
  cudaEvent_t event_ = nullptr;
  int ordinal_ = 0;
};

class NcclRoute final : public Route {
 public:
  NcclRoute(const Context& dist, SumShape shape)
      : world_(nccl_comm_of(dist, Scope::world)),
        shape_(shape),
        size_(size_of(shape.dtype)),
        wide_size_(size_of(wide_type(shape.dtype))),
        exchange_(world_, shape.dtype, shape.leaves) {}

  void add(int leaf, std::span<const DeviceInput> values, cudaStream_t stream) override {
    std::vector<LeafSpan> merged = subtrees_;
    push_subtree(merged, {leaf, leaf + 1}, shape_.leaves);
    const std::size_t lowest = merged.size() - 1;
    if (lowest == partials_.size()) partials_.emplace_back(shape_.elements * wide_size_);

    order_.after_earlier_calls(stream);
    std::size_t offset = 0;
    for (const DeviceInput& tensor : values) {
      Chain chain = widening(tensor, partials_[lowest].data() + offset);
      for (std::size_t i = lowest; i < subtrees_.size(); ++i) {
        chain.partials[chain.partial_count++] = partials_[i].data() + offset;
      }
      check(launch_chain(chain, stream), "the kernel that adds");
      offset += tensor.elements * wide_size_;
    }
    order_.before_later_calls(stream);
    subtrees_ = std::move(merged);
  }

  void reserve() override { exchange_.reserve(shape_.elements); }

  void finish(std::span<const DeviceOutput> totals, cudaStream_t stream) override {
    for_each_piece(stream, [&](std::size_t first, std::size_t length) {
      std::vector<const std::byte*> partials(subtrees_.size());
      for (std::size_t i = 0; i < partials.size(); ++i) {
        partials[i] = partials_[i].data() + first * wide_size_;
      }
      if (totals.size() == 1) {
        exchange_.run(std::move(partials), element(totals.front().data, first), length, stream);
      } else {
        exchange_.run(std::move(partials), exchange_.staging(), length, stream);
        deal_out(totals, first, length, stream);
      }
    });
  }

  void sum_in_place(void* values, cudaStream_t stream) override {
    for_each_piece(stream, [&](std::size_t first, std::size_t length) {
      std::byte* const piece = element(values, first);
      const bool is_wide = size_ == wide_size_;
      if (!is_wide) {
        check(launch_chain(widening({piece, length}, exchange_.staging()), stream),
              "the kernel that adds");
      }
      exchange_.run({is_wide ? piece : exchange_.staging()}, piece, length, stream);
    });
  }

  void reset() noexcept override { subtrees_.clear(); }

 private:
  [[nodiscard]] std::byte* element(void* values, std::size_t index) const {
    return static_cast<std::byte*>(values) + index * size_;
  }

  [[nodiscard]] Chain widening(DeviceInput values, std::byte* result) const {
    return {.last = values.data,
            .result = result,
            .last_type = shape_.dtype,
            .result_type = wide_type(shape_.dtype),
            .elements = values.elements};
  }

  template <class Work>
  void for_each_piece(cudaStream_t stream, const Work& work) {
    world_.guarded([&] {
      order_.after_earlier_calls(stream);
      const std::size_t step = exchange_.piece_elements();
      for (std::size_t first = 0; first < shape_.elements; first += step) {
        work(first, std::min(step, shape_.elements - first));
      }
      world_.wait_done(stream);
    });
  }

  /// Copies a piece of the total from the staging buffer to the tensors that it overlaps.
  void deal_out(std::span<const DeviceOutput> totals, std::size_t first, std::size_t length,
                cudaStream_t stream) const {
    std::size_t start = 0;
    for (const DeviceOutput& tensor : totals) {
      const std::size_t from = std::max(start, first);
      const std::size_t to = std::min(start + tensor.elements, first + length);
      if (from < to) {
        queue_copy(world_.context(), element(tensor.data, from - start),
                   element(exchange_.staging(), from - first), (to - from) * size_, stream);
      }
      start += tensor.elements;
    }
  }

  NcclComm& world_;
  SumShape shape_;
  std::size_t size_;
  std::size_t wide_size_;
  Exchange exchange_;
  /// The whole subtrees added so far. Each has its sum in the partial of the same index.
  std::vector<LeafSpan> subtrees_;
  std::vector<DeviceBuffer> partials_;
  StreamOrder order_;
};

}  // namespace

std::unique_ptr<Route> route_by_nccl(const Context& dist, SumShape shape) {
  return std::make_unique<NcclRoute>(dist, shape);
}

}  // namespace distinit::detail::cuda
