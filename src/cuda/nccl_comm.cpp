#include "cuda/nccl_comm.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <distinit/cuda.hpp>
#include <optional>
#include <utility>

#include "collective/job.hpp"
#include "cuda/device.hpp"
#include "cuda/status.hpp"
#include "cuda/survey.hpp"

namespace distinit::detail::cuda {
namespace {

/// By `Scope`.
using NcclComms = std::array<std::optional<NcclComm>, 2>;

void refuse_unless_nccl_fits(Channel& channel, const GpuInventory& inventory) {
  if (!inventory.shared_gpus.empty()) {
    channel.fail_together(
        ErrorKind::input,
        fmt::format("NCCL needs a GPU for each rank, but {}. Start fewer ranks, "
                    "or use distinit::cuda's sums, which then go through the host.",
                    inventory.shared_gpus));
  }
  if (!inventory.unequal_settings.empty()) {
    channel.fail_together(
        ErrorKind::input,
        fmt::format(
            "NCCL would hang, because ranks differ in its version or settings. Give all the "
            "same library, nccl.conf and variables (mpirun -x NAME):\n  {}",
            inventory.unequal_settings));
  }
}

/// Collective. Gives each rank the id that `maker` made. Every maker passes its own as `id`.
ncclUniqueId share_id(const Context& dist, ncclUniqueId id, std::optional<int> maker) {
  constexpr std::size_t record = sizeof(int) + sizeof id;
  const auto bytes_of = [](const auto& value) {
    return std::string(reinterpret_cast<const char*>(&value), sizeof value);
  };
  Channel& channel = channel_of(dist);
  std::string all;
  for (const std::string& made :
       channel.gather(maker == dist.rank() ? bytes_of(*maker) + bytes_of(id) : "")) {
    all += made;
  }
  channel.broadcast(all, 0);
  for (std::size_t at = 0; maker && at < all.size(); at += record) {
    if (all.compare(at, sizeof(int), bytes_of(*maker)) == 0) {
      std::memcpy(&id, &all[at + sizeof(int)], sizeof id);
    }
  }
  return id;
}

void tear_down(NcclComm& comm, bool together) {
  if (together) channel_of(comm.context()).agree({.kind = "the end of NCCL"});
  if (comm.handle() == nullptr || cuda_is_unloading()) return;
  const DeviceScope scope(comm.context());
  if (together) {
    comm.guarded([&] { comm.end(); });
  } else {
    comm.abort();
  }
}

void start_nccl_comm(const Context& dist, Scope scope, std::optional<NcclComm>& comm) {
  Channel& channel = channel_of(dist);
  const GpuInventory& inventory = inventory_of(dist);
  std::vector<int> members = inventory.members;
  if (scope == Scope::host) {
    const std::vector<int>& host_of = channel.roster().host_of;
    std::erase_if(members, [&](int rank) { return host_of[rank] != host_of[dist.rank()]; });
  }
  const auto maker = members.empty() ? std::nullopt : std::optional(members.front());

  const Call call{.kind = scope == Scope::world ? "the start of NCCL"
                                                : "the start of NCCL on each host"};
  channel.agree(call);
  refuse_unless_nccl_fits(channel, inventory);

  std::optional<DeviceScope> device;
  ncclUniqueId id{};
  enter_after(dist, call, [&] {
    device.emplace(dist);
    if (maker == dist.rank()) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  });
  id = share_id(dist, id, maker);

  comm.emplace(dist, std::move(members));
  comm->guarded([&] {
    if (comm->rank() >= 0) comm->start(id);
    channel.agree(call);  // So that ranks without a GPU learn of a failure here too.
  });
  dist.job().teardown_steps.emplace_back([&comm](bool together) { tear_down(*comm, together); });
  dist.job().tear_down_before_libraries();
}

}  // namespace

NcclComm::NcclComm(const Context& dist, std::vector<int> members)
    : dist_(dist), members_(std::move(members)) {
  const auto own = std::ranges::find(members_, dist.rank());
  if (own != members_.end()) rank_ = static_cast<int>(own - members_.begin());
}

void NcclComm::guarded(const std::function<void()>& work) {
  try {
    try {
      work();
    } catch (const GpuError& error) {
      // Before the abort, so that peers report this and not the connection that it closes.
      channel_of(dist_).progress().abandon(error.kind(), without_own_name(error.what()));
    }
  } catch (...) {
    for (std::optional<NcclComm>& comm : dist_.job().attachments.get<NcclComms>()) {
      if (comm) comm->abort();
    }
    throw;
  }
}

void NcclComm::start(const ncclUniqueId& id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const int size = static_cast<int>(members_.size());
  wait_queued(ncclCommInitRankConfig(&handle_, size, id, rank_, &config), "starting NCCL");
}

bool NcclComm::is_ready(std::string_view action) const {
  if (handle_ == nullptr) return true;
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle_, &state), "ncclCommGetAsyncError");
  check(state, action);
  return state == ncclSuccess;
}

void NcclComm::wait_queued(ncclResult_t result, std::string_view action) {
  check(result, action);
  channel_of(dist_).wait_until([&] { return is_ready(action); });
}

void NcclComm::wait_done(cudaStream_t stream) {
  channel_of(dist_).wait_until([&] {
    if (!is_ready("an NCCL transfer")) return false;
    const cudaError_t state = cudaStreamQuery(stream);
    if (state == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    check(state, "work on the CUDA stream");
    return true;
  });
}

void NcclComm::end() {
  wait_queued(ncclCommFinalize(handle_), "ncclCommFinalize");
  check(ncclCommDestroy(std::exchange(handle_, nullptr)), "ncclCommDestroy");
}

void NcclComm::abort() noexcept {
  if (handle_ != nullptr) ncclCommAbort(std::exchange(handle_, nullptr));
}

NcclComm& nccl_comm_of(const Context& dist, Scope scope) {
  // The job has one of each, whichever group asks first.
  const Context world(dist.job());
  const auto claim = channel_of(world).claim("the start of NCCL");
  std::optional<NcclComm>& comm =
      dist.job().attachments.get<NcclComms>().at(static_cast<std::size_t>(scope));
  if (!comm) start_nccl_comm(world, scope, comm);
  return *comm;
}

}  // namespace distinit::detail::cuda

namespace distinit::cuda {

ncclComm_t Communicator::handle() const noexcept { return comm_->handle(); }

int Communicator::rank() const noexcept { return comm_->rank(); }

int Communicator::size() const noexcept { return static_cast<int>(members().size()); }

const std::vector<int>& Communicator::members() const noexcept { return comm_->members(); }

void Communicator::check(ncclResult_t result) const {
  comm_->guarded([&] { comm_->wait_queued(result, "an NCCL call"); });
}

void Communicator::synchronize(cudaStream_t stream) const {
  if (rank() < 0) return;
  comm_->guarded([&] {
    const detail::cuda::DeviceScope scope(comm_->context());
    comm_->wait_done(stream);
  });
}

Communicator world_communicator(const Context& dist) {
  return Communicator(detail::cuda::nccl_comm_of(dist, detail::cuda::Scope::world));
}

Communicator host_communicator(const Context& dist) {
  return Communicator(detail::cuda::nccl_comm_of(dist, detail::cuda::Scope::host));
}

}  // namespace distinit::cuda
