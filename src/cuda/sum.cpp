#include "cuda/sum.hpp"

#include <distinit/cuda.hpp>
#include <mutex>

#include "collective/job.hpp"
#include "cuda/device.hpp"
#include "cuda/route.hpp"
#include "cuda/survey.hpp"
#include "reduce/leaf_ledger.hpp"
#include "reduce/summable.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace distinit::detail::cuda {
namespace {

struct FallbackWarning {
  std::once_flag once;
};

void warn_of_fallback(const Group& group, const std::string& reason) {
  if (group.rank() != 0 || group.size() == 1) return;
  std::call_once(group.job().attachments.get<FallbackWarning>().once, log_verbatim, LogLevel::warn,
                 "device sums go through the host, which is slower: " + reason);
}

std::unique_ptr<Route> choose_route(const Group& group, SumShape shape) {
  with_summable(shape.dtype, [](auto /*value*/) {});
  Channel& channel = channel_of(group);
  const auto claim = channel.claim("a device sum");
  const Context dist(group.job());
  if (!channel.members().is_world()) {
    if (!dist.gpus().empty()) warn_of_fallback(group, "only the world's sums use NCCL");
    return route_by_host(group, shape);
  }
  const GpuInventory& inventory = inventory_of(dist);
  if (inventory.host_fallback_reason.empty()) return route_by_nccl(dist, shape);
  if (!inventory.members.empty()) warn_of_fallback(group, inventory.host_fallback_reason);
  return route_by_host(group, shape);
}

/// `what` is such as "the total".
template <class Span>
void require_on_gpu(const Context& dist, std::span<const Span> tensors, std::string_view what) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto [data, elements] = tensors[i];
    if (elements == 0 || (data == nullptr && std::is_same_v<Span, DeviceInput>)) continue;
    if (const auto reason = why_unreachable(dist, data)) {
      fail_input("{}{} {}.", tensors.size() > 1 ? fmt::format("tensor {} of ", i) : "", what,
                 *reason);
    }
  }
}

/// Checks every call, so that both routes refuse the same things in the same words.
class CheckedSum final : public DeviceSum {
 public:
  CheckedSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
             Label label)
      : group_(group),
        dist_(group.job()),
        dtype_(dtype),
        ledger_(group, leaves, sizes, label),
        route_(choose_route(group, {dtype, leaves, ledger_.elements()})) {}

  [[nodiscard]] LeafRange my_leaves() const noexcept override { return ledger_.own_leaves(); }
  [[nodiscard]] std::span<const std::size_t> sizes() const noexcept override {
    return ledger_.sizes();
  }

  void add(int leaf, std::span<const DeviceInput> tensors, void* stream) override {
    ledger_.check_leaf(leaf, tensors, /*may_be_empty=*/false);
    const DeviceScope scope(dist_);
    require_on_gpu(dist_, tensors, fmt::format("leaf {}", leaf));
    route_->add(leaf, tensors, static_cast<cudaStream_t>(stream));
    ledger_.count_leaf();
  }

  void finish(std::span<const DeviceOutput> totals, void* stream) override {
    const auto claim = channel_of(group_).claim("cuda::TreeSum::finish");
    std::optional<DeviceScope> scope;
    enter_after(group_, ledger_.call("cuda::TreeSum::finish", dtype_), [&] {
      const std::string problem = ledger_.finish_problem(totals);
      if (!problem.empty()) fail_input("{}", problem);
      scope.emplace(dist_);
      require_on_gpu(dist_, totals, "the total");
      route_->reserve();
    });
    route_->finish(totals, static_cast<cudaStream_t>(stream));
    reset();
  }

  void reset() noexcept override {
    ledger_.reset();
    route_->reset();
  }

 private:
  Group group_;
  Context dist_;
  DType dtype_;
  LeafLedger ledger_;
  std::unique_ptr<Route> route_;
};

}  // namespace

std::unique_ptr<DeviceSum> make_tree_sum(const Group& group, DType dtype, int leaves,
                                         std::span<const std::size_t> sizes, Label label) {
  return std::make_unique<CheckedSum>(group, dtype, leaves, sizes, label);
}

void sum_in_place(const Group& group, DType dtype, DeviceOutput values, cudaStream_t stream,
                  Label label) {
  const auto claim = channel_of(group).claim("cuda::allreduce_sum");
  const Context dist(group.job());
  const std::unique_ptr<Route> route = choose_route(group, {dtype, group.size(), values.elements});
  std::optional<DeviceScope> scope;
  const Call call{.kind = "cuda::allreduce_sum",
                  .label = label,
                  .same_site = true,
                  .dtype = dtype,
                  .elements = values.elements};
  enter_after(group, call, [&] {
    scope.emplace(dist);
    require_on_gpu(dist, std::span<const DeviceOutput>(&values, 1), "the buffer");
    route->reserve();
  });
  route->sum_in_place(values.data, stream);
}

}  // namespace distinit::detail::cuda
