#include "cuda/plugin.hpp"

#include <algorithm>
#include <distinit/collectives.hpp>
#include <distinit/cuda.hpp>

#include "cuda/device.hpp"
#include "cuda/nccl_comm.hpp"
#include "cuda/status.hpp"
#include "cuda/sum.hpp"
#include "support/immortal.hpp"

namespace distinit::detail::cuda {
namespace {

/// Has each GPU add its number plus one, and says whether all of the total is right.
bool nccl_adds_up(const Context& dist, NcclComm& world) {
  constexpr std::size_t elements = std::size_t{1} << 18U;
  constexpr std::size_t bytes = elements * sizeof(double);
  std::vector<double> values(elements, world.rank() + 1.0);
  const DeviceScope scope(dist);
  DeviceBuffer buffer;
  world.guarded([&] {
    buffer = DeviceBuffer(bytes);
    queue_copy(dist, buffer.data(), values.data(), bytes, nullptr);
    world.wait_queued(ncclAllReduce(buffer.data(), buffer.data(), elements, ncclDouble, ncclSum,
                                    world.handle(), nullptr),
                      "ncclAllReduce");
    world.wait_done(nullptr);
    queue_copy(dist, values.data(), buffer.data(), bytes, nullptr);
    wait_for_copies(dist, nullptr);
  });
  const auto gpus = static_cast<double>(world.members().size());
  return std::ranges::all_of(values, [&](double sum) { return sum == gpus * (gpus + 1) / 2; });
}

class Plugin final : public CudaPlugin {
 public:
  [[nodiscard]] std::string versions() const override {
    int runtime = 0;
    check(cudaRuntimeGetVersion(&runtime), "cudaRuntimeGetVersion");
    return fmt::format("CUDA {}.{}, NCCL {}", runtime / 1000, runtime % 1000 / 10, nccl_version());
  }

  [[nodiscard]] int device(const Context& dist, int index) const override {
    return distinit::cuda::device(dist, index);
  }

  void bind_thread(const Context& dist, int index) const override {
    distinit::cuda::bind_thread(dist, index);
  }

  [[nodiscard]] std::unique_ptr<DeviceSum> tree_sum(const Group& group, DType dtype, int leaves,
                                                    std::span<const std::size_t> sizes,
                                                    Label label) const override {
    return make_tree_sum(group, dtype, leaves, sizes, label);
  }

  void allreduce_sum(const Group& group, DType dtype, DeviceOutput values, void* stream,
                     Label label) const override {
    sum_in_place(group, dtype, values, static_cast<cudaStream_t>(stream), label);
  }

  void copy_to_host(const Context& dist, std::span<std::byte> host, const void* device,
                    void* stream) const override {
    const DeviceScope scope(dist);
    queue_copy(dist, host.data(), device, host.size(), static_cast<cudaStream_t>(stream));
    wait_for_copies(dist, static_cast<cudaStream_t>(stream));
  }

  [[nodiscard]] int try_nccl(const Context& dist) const override {
    NcclComm& world = nccl_comm_of(dist, Scope::world);
    barrier(dist, "a trial of NCCL");
    const bool right = world.rank() < 0 || nccl_adds_up(dist, world);
    on_every_rank(dist, [&] {
      if (!right) fail(ErrorKind::system, "ncclAllReduce gave a wrong sum. Run NCCL's own tests.");
    });
    return static_cast<int>(world.members().size());
  }
};

}  // namespace
}  // namespace distinit::detail::cuda

extern "C" const distinit::detail::CudaPlugin* distinit_cuda_plugin() {
  return &distinit::detail::immortal<distinit::detail::cuda::Plugin>();
}
