#include "device/shared_communicators.hpp"

#include <algorithm>
#include <array>
#include <distinit/collectives.hpp>

namespace distinit::detail::device {
namespace {

Task start_shared(Job& job, const Call& call, Scope scope, Communicator*& started) {
  Channel& world = *job.world;
  co_await world.open(call);
  const NcclGroup group = nccl_group_of(job, world);
  GpuInventory inventory;
  co_await collect_inventory(group, inventory);
  if (!inventory.shared_gpus.empty()) {
    world.throw_together(
        ErrorKind::input,
        fmt::format("NCCL needs a GPU for each rank, but {}. Start fewer ranks, or use "
                    "distinit::cuda's sums, which then go through the host.",
                    inventory.shared_gpus));
  }
  if (!inventory.nccl_problem.empty())
    world.throw_together(ErrorKind::input, inventory.nccl_problem);

  const std::vector<int>& host_of = group.host_map.host_of;
  if (scope == Scope::host)
    std::erase_if(inventory.members,
                  [&](int rank) { return host_of[rank] != host_of[group.rank]; });
  Task starting = start_communicator(group, inventory.members, /*most_channels=*/0, started);
  co_await std::move(starting);
}

/// Polls `is_done` until the job's timeout. An error of CUDA or NCCL inside it fails the whole job.
void wait_guarded(const Communicator& communicator, const std::function<bool()>& is_done) {
  const auto waiting = [](const std::function<bool()>& test) -> Task {
    co_await until([&test] { return test(); });
  };
  Job& job = *communicator.job;
  Task task = guarded(job, &OwnGpu::of(Context(job)), waiting(is_done));
  job.world->wait_until([&task] { return task.poll() == PollResult::done; });
}

/// Sums a buffer that each GPU has filled with its NCCL rank plus one, and checks the total.
bool nccl_sums_correctly(const Context& dist, const Communicator& world) {
  constexpr std::size_t elements = std::size_t{1} << 18U;
  std::vector<double> values(elements, world.rank + 1.0);
  const OwnGpu& gpu = OwnGpu::of(dist);
  Memory memory;
  wait_guarded(world, [&] {
    memory = Memory(gpu, elements * sizeof(double));
    gpu.copy_now(memory.address(), address_of(values.data()), memory.bytes());
    world.issue(
        [&] { nccl().add_doubles(world.handle, memory.address(), elements, /*stream=*/nullptr); });
    return true;
  });
  wait_until_done(world, /*stream=*/nullptr);
  memory.move_to_host(values.data());
  const auto gpus = static_cast<double>(world.members.size());
  return std::ranges::all_of(values, [&](double sum) { return sum == gpus * (gpus + 1) / 2; });
}

}  // namespace

Communicator& shared_communicator(const Context& dist, Scope scope) {
  // The job has one communicator for each scope, whichever group asks for it.
  Job& job = dist.job();
  const Call call{.kind = scope == Scope::world ? "the start of NCCL for the program"
                                                : "the start of NCCL on each host"};
  const auto claim = job.world->claim(call.kind);
  Communicator*& started =
      job.attachments.get<std::array<Communicator*, 2>>().at(static_cast<std::size_t>(scope));
  if (started != nullptr) return *started;

  const OwnGpu* gpu = nullptr;
  // If this fails, `collect_inventory` tries again and tells all ranks what went wrong.
  static_cast<void>(failure_of([&] { gpu = &OwnGpu::of(dist); }));
  run_blocking(Context(job), call, gpu, [&](Channel& /*world*/, const Call& kept) {
    return start_shared(job, kept, scope, started);
  });
  return *started;
}

void wait_until_queued(const Communicator& communicator, int result) {
  constexpr std::string_view action = "an NCCL call";
  wait_guarded(communicator, [&] {
    if (communicator.rank >= 0) nccl().check(result, action);
    return communicator.is_ready(action);
  });
}

void wait_until_done(const Communicator& communicator, Stream stream) {
  if (communicator.rank < 0) return;
  std::optional<Event> end;
  wait_guarded(communicator, [&] {
    if (!communicator.is_ready("an NCCL transfer")) return false;
    if (!end) end.emplace(OwnGpu::of(Context(*communicator.job))).record(stream);
    return end->is_done();
  });
}

int try_nccl(const Context& dist) {
  const Communicator& world = shared_communicator(dist, Scope::world);
  distinit::barrier(dist, "a trial of NCCL");
  const bool is_right = world.rank < 0 || nccl_sums_correctly(dist, world);
  on_every_rank(dist, [&] {
    if (!is_right) fail(ErrorKind::system, "ncclAllReduce gave a wrong sum. Run NCCL's own tests.");
  });
  return static_cast<int>(world.members.size());
}

}  // namespace distinit::detail::device
