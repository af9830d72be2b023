// The turns of a step, and the choice between the host and GPUs.

#include "gradients/gradient_reducer.hpp"

#include <array>
#include <mutex>
#include <optional>

#include "device/link.hpp"
#include "gradients/path.hpp"

namespace distinit::detail {
namespace {

class StepsOfGradients final : public GradientReducer {
 public:
  StepsOfGradients(const Group& group, int leaves, bool overlap, Label label)
      : shape_(group, leaves, overlap, label),
        on_host_(make_host_path(shape_)),
        path_(on_host_.get()) {}

  bool choose_gpus(std::string_view obstacle) override {
    abandon();
    const bool uses_gpus =
        may_use_gpus_ && all_can_use_gpus(std::string(obstacle)) && has_device_path();
    const std::scoped_lock lock(mutex_);
    path_ = uses_gpus ? on_gpus_.get() : on_host_.get();
    return uses_gpus;
  }

  void prepare(std::span<const GradientForm> forms, const Allocate& allocate) override {
    abandon();
    path_->prepare(forms, allocate);
  }

  void begin(void* stream) override {
    path_->begin(stream);
    next_leaf_ = *shape_.own.begin();
  }

  bool begin_leaf(int leaf) override {
    const std::scoped_lock lock(mutex_);
    require_turn(leaf, /*has_begun=*/false);
    takes_offers_ = path_->begin_leaf(leaf);
    is_in_leaf_ = true;
    return takes_offers_;
  }

  void offer(std::size_t index, const void* values, void* stream) override {
    const std::scoped_lock lock(mutex_);
    if (takes_offers_) path_->offer(index, values, stream);
  }

  void end_leaf(int leaf, std::span<const void* const> gradients, void* stream) override {
    const std::scoped_lock lock(mutex_);
    require_turn(leaf, /*has_begun=*/true);
    takes_offers_ = false;
    path_->end_leaf(leaf, gradients, stream);
    is_in_leaf_ = false;
    next_leaf_ = leaf + 1;
  }

  std::vector<std::shared_ptr<void>> finish() override {
    require_turn(*shape_.own.end(), /*has_begun=*/false);
    return path_->finish();
  }

  void abandon() noexcept override {
    const std::scoped_lock lock(mutex_);
    takes_offers_ = is_in_leaf_ = false;
    next_leaf_.reset();
    path_->abandon();
  }

 private:
  void require_turn(int leaf, bool has_begun) const {
    if (leaf == next_leaf_ && has_begun == is_in_leaf_) return;
    fail_input(
        "another step of this GradientSum has begun; run one loop over its leaves at a time");
  }

  /// The first rank that cannot says why.
  bool all_can_use_gpus(std::string obstacle) {
    const Group& group = shape_.group;
    const Context dist(group.job());
    const bool has_gpu = !dist.gpus().empty();
    if (!has_gpu || obstacle.empty()) obstacle = device::gpu_obstacle(dist);

    std::array<std::int32_t, 2> firsts{has_gpu ? group.rank() : group.size(),
                                       obstacle.empty() ? group.size() : group.rank()};
    channel_of(group).agree(shape_.call("the choice of a device"),
                            std::as_writable_bytes(std::span(firsts)),
                            Reduction(DType::int32, Op::min).combine());
    const auto [first_with_gpu, first_unable] = firsts;
    may_use_gpus_ = first_with_gpu < group.size();
    if (may_use_gpus_ && first_unable == group.rank())
      device::warn_of_host_route(group.job(), with_own_name(obstacle));
    return first_unable == group.size();
  }

  bool has_device_path() {
    if (!on_gpus_) on_gpus_ = make_device_path(shape_);
    may_use_gpus_ = on_gpus_ != nullptr;
    return may_use_gpus_;
  }

  GradientSumShape shape_;
  std::unique_ptr<GradientPath> on_host_;
  std::unique_ptr<GradientPath> on_gpus_;
  GradientPath* path_;
  /// Once it is false it stays so, on all ranks, and the choice costs nothing.
  bool may_use_gpus_ = true;

  /// Guards a leaf against autograd's threads.
  std::mutex mutex_;
  /// Unset once the step has been left.
  std::optional<int> next_leaf_;
  bool is_in_leaf_ = false;
  bool takes_offers_ = false;
};

}  // namespace

std::unique_ptr<GradientReducer> make_gradient_reducer(const Group& group, int leaves, bool overlap,
                                                       Label label) {
  return std::make_unique<StepsOfGradients>(group, leaves, overlap, label);
}

}  // namespace distinit::detail
