#include "device/sharded_sum.hpp"

#include <distinit/detail/device.hpp>

#include "device/launches.hpp"
#include "support/fork.hpp"

namespace distinit::detail::device {

std::string ShardedSum::memory_problem(const Values& values, const Values& shard) {
  refuse_in_child("cuda::ShardedSum::add_round");
  const Failure failure = failure_of([&] {
    gpu_ = &OwnGpu::of(Context(group().job()));
    const DeviceGuard current(gpu_->dist());
    gpu_->require_accessible(values.data, values.bytes().size(), "the leaf");
    gpu_->require_accessible(shard.data, shard.bytes().size(), "the shard");
  });
  return failure.message;
}

std::shared_ptr<void> ShardedSum::allocate(std::size_t bytes) {
  if (allocate_ && bytes > 0) return allocate_(bytes);
  const DeviceGuard current(gpu_->dist());
  const auto memory = std::make_shared<Memory>(*gpu_, bytes);
  return {memory, pointer_to<void>(memory->address())};
}

void ShardedSum::exchange(const Values& values, std::span<const std::size_t> counts,
                          std::span<std::byte> received, Stream stream) {
  const DeviceCall call{.kind = DeviceKind::alltoall,
                        .values = values,
                        .stream = stream,
                        .counts = counts,
                        .result = {received}};
  const Mode mode = allocate_ ? Mode::async : Mode::blocking;
  on_device(group(), call, label(), mode).wait(static_cast<CUstream_st*>(stream));
}

void ShardedSum::merge(const Merge& merge, const Addition& addition, Stream stream) {
  if (gpu_->dist().gpus().empty()) return AnyShardedSum::merge(merge, addition, stream);
  const DeviceGuard current(gpu_->dist());
  launch(gpu_->driver(), std::span(&merge, 1), stream);
}

void ShardedSum::wait_for_merges(Stream stream) {
  if (allocate_) return;
  const DeviceGuard current(gpu_->dist());
  gpu_->driver().synchronize(stream);
}

}  // namespace distinit::detail::device
