// gpu_probe COMMAND [RANK:NAME=VALUE...]: a user of distinit::cuda that checks what it gets.
// Each RANK:NAME=VALUE sets a variable on one rank, after dist_init().

#include <algorithm>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "collective/job.hpp"
#include "gpu/device_array.hpp"
#include "gpu/measurements.hpp"
#include "gpu/probe.hpp"

namespace distinit::test {
namespace {

constexpr std::size_t mib = std::size_t{1} << 20U;

void in_new_thread(const std::function<void()>& work) {
  std::async(std::launch::async, work).get();
}

void count_gpus(const Context& /*dist*/) { fmt::print("{}\n", visible_count()); }

void touch_gpu(const Context& dist) { const DeviceArray batch(dist, std::vector<float>(64)); }

void expect_only_own_contexts(const Context& dist) {
  on_every_rank(dist, [&] {
    expect(gpus_with_context() == own_gpus(dist),
           fmt::format("contexts on [{} ], but the rank has [{} ]", gpus_with_context(),
                       own_gpus(dist)));
  });
  say(dist, "contexts" + gpus_with_context());
}

void use_threads(const Context& dist) {
  for (int loader = 0; loader < 2; ++loader) {
    in_new_thread([&] {
      cuda::bind_thread(dist);
      touch_gpu(dist);
    });
  }
  cuda::bind_thread(dist);
  // distinit's own calls must leave no context either, even on threads that nobody bound.
  const DeviceArray values(dist, std::vector<float>(64, 1.0F));
  std::optional<cuda::TreeSum<float>> sum(std::in_place, dist, dist.size(), 64);
  in_new_thread([&] { sum->add(dist.rank(), values.span(), nullptr); });
  sum->finish(values.span(), nullptr);
  in_new_thread([&] { sum.reset(); });
  expect_only_own_contexts(dist);
}

void forget_to_bind(const Context& dist) {
  cuda::bind_thread(dist);
  in_new_thread([&] { touch_gpu(dist); });
  expect_only_own_contexts(dist);
}

void use_second_gpu(const Context& dist) {
  cuda::bind_thread(dist);
  const DeviceArray on_first(dist, std::vector<float>(64));
  cuda::bind_thread(dist, 1);
  const DeviceArray on_second(dist, std::vector<float>(64));
  cuda::allreduce_sum(dist, on_first.span(), nullptr);
  say(dist, "current" + current_gpu());
  cuda::allreduce_sum(dist, on_second.span(), nullptr);
}

void find_device(const Context& dist) {
  const int ordinal = cuda::device(dist);
  say(dist, fmt::format("device {} is{}; contexts{}.", ordinal, short_name(ordinal),
                        gpus_with_context()));
}

void fill_pool(const Context& dist) {
  constexpr std::size_t block = 64 * mib;
  constexpr std::size_t enough = 1024 * mib;
  cuda::bind_thread(dist);
  std::size_t taken = 0;
  for (void* memory = nullptr; taken < enough; taken += block) {
    if (cudaMallocAsync(&memory, block, nullptr) != cudaSuccess) break;
  }
  cudaMemPool_t pool = nullptr;
  std::uint64_t threshold = 0;
  must(cudaDeviceGetMemPool(&pool, cuda::device(dist)));
  must(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  say(dist, fmt::format("the pool gave {} MiB, and {}", taken / mib,
                        threshold == 0 ? "gives memory back" : "keeps its memory"));
  const std::size_t limit = dist.gpus().front().memory_limit_bytes;
  const std::size_t allowed = limit == 0 ? enough : std::min(limit, enough);
  expect(taken <= allowed && taken + block >= allowed,
         fmt::format("the pool gave {} MiB, not {}", taken / mib, allowed / mib));
}

/// Adds up the members' ranks, as a user of NCCL would.
std::string describe(const Context& dist, const cuda::Communicator& nccl) {
  if (nccl.rank() < 0) return fmt::format("outside {}", nccl.size());
  DeviceArray values(dist, std::vector<double>(1000, dist.rank()));
  double* const data = values.span().data();
  nccl.check(ncclAllReduce(data, data, 1000, ncclDouble, ncclSum, nccl.handle(), nullptr));
  nccl.synchronize(nullptr);
  double expected = 0;
  for (const int member : nccl.members()) expected += member;
  expect(std::ranges::count(values.read(), expected) == 1000, "ncclAllReduce gave a wrong sum");
  return fmt::format("{} of {}, sum {}", nccl.rank(), nccl.size(), expected);
}

void use_nccl(const Context& dist) {
  const cuda::Communicator world = cuda::world_communicator(dist);
  const cuda::Communicator host = cuda::host_communicator(dist);
  expect(cuda::world_communicator(dist).handle() == world.handle(), "NCCL was started twice");
  cuda::bind_thread(dist);
  const std::string in_world = describe(dist, world);
  say(dist, fmt::format("world {}; host {}", in_world, describe(dist, host)));
}

void use_nccl_after_a_pause(const Context& dist) {
  const cuda::Communicator world = cuda::world_communicator(dist);
  std::this_thread::sleep_for(*dist.options().collective_timeout * 1.2);
  say(dist, "world " + describe(dist, world));
}

/// After one message, which connects the two ranks, NCCL's kernel waits for a second for ever.
void wait_for_no_sender(const Context& dist) {
  const cuda::Communicator world = cuda::world_communicator(dist);
  const DeviceArray values(dist, std::vector<double>(8));
  double* const data = values.span().data();
  if (dist.rank() == 1) world.check(ncclSend(data, 8, ncclDouble, 0, world.handle(), nullptr));
  for (int i = 0; i < 2 && dist.rank() == 0; ++i)
    world.check(ncclRecv(data, 8, ncclDouble, 1, world.handle(), nullptr));
  world.synchronize(nullptr);
  barrier(dist);
}

/// Made before main, and so destroyed after CUDA's exit handlers have run.
std::optional<cuda::TreeSum<float>> lasting_sum;

void sum_once(const Context& dist) {
  constexpr std::size_t elements = mib / 4;
  lasting_sum.emplace(dist, 8, elements);
  cuda::bind_thread(dist);
  DeviceArray values(dist, std::vector<float>(elements, 0.5F));
  for (const int leaf : lasting_sum->my_leaves()) lasting_sum->add(leaf, values.span(), nullptr);
  lasting_sum->finish(values.span(), nullptr);
  say(dist, fmt::format("total {}", values.read().back()));
}

void sum_and_finalize(const Context& dist) {
  sum_once(dist);
  dist_finalize();
}

void leave_early(const Context& dist) {
  sum_once(dist);
  if (dist.rank() == 1) throw std::runtime_error("the data is bad");
  sum_once(dist);
}

void sum_in_two_groups(const Context& dist) {
  cuda::bind_thread(dist);
  const std::array<Group, 2> groups{dist, dist.split(0, dist.rank())};
  DeviceArray values(dist, std::vector<float>(128));
  Work first = cuda::allreduce_async(groups[0], values.span().first(64), Op::sum, nullptr);
  try {
    cuda::allreduce(groups[1], values.span().last(64), Op::sum, nullptr);
    first.wait();
  } catch (const Error&) {
    // After a fault the buffers are the program's again.
    values.write(std::vector<float>(128), nullptr);
    throw;
  }
}

/// Only the stream waits for the sum, and the program then reads the total as a save would.
void sum_on_stream(const Context& dist) {
  cuda::bind_thread(dist);
  DeviceArray values(dist, std::vector<float>(128, 1.0F));
  // A fault of the mock NCCL then comes only after the host has gone on.
  call_driver("mockHoldTransfers", 1);
  cuda::allreduce_async(dist, values.span(), Op::sum, nullptr).wait(nullptr);
  call_driver("mockHoldTransfers", 0);
  say(dist, fmt::format("total {}", values.read().back()));
}

/// Rank 0 has a fault while its stream still waits for a sum, which is only slow.
void fail_during_sum(const Context& dist) {
  cuda::bind_thread(dist);
  DeviceArray values(dist, std::vector<float>(128, 1.0F));
  call_driver("mockHoldTransfers", 1);
  cuda::allreduce_async(dist, values.span(), Op::sum, nullptr).wait(nullptr);
  const std::jthread releaser([] {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    call_driver("mockHoldTransfers", 0);
  });
  try {
    if (dist.rank() == 0) dist.job().progress->abandon(ErrorKind::system, "a made-up fault");
    barrier(dist);
  } catch (const Error&) {
    say(dist, fmt::format("total {}", values.read().back()));
    throw;
  }
}

void sum_without_room(const Context& dist) {
  cuda::bind_thread(dist);
  DeviceArray values(dist, std::vector<float>(mib, 1.0F));
  try {
    cuda::allreduce_sum(dist, values.span(), nullptr);
  } catch (const Error& error) {
    say(dist, error.what());
  }
  cuda::allreduce_sum(dist, values.span().last(100), nullptr);
  say(dist, fmt::format("totals {} and {}", values.read().front(), values.read().back()));
}

void set_variables(const Context& dist, std::span<char*> assignments) {
  const std::string prefix = fmt::format("{}:", dist.rank());
  for (char* const assignment : assignments) {
    if (std::string_view(assignment).starts_with(prefix)) putenv(assignment + prefix.size());
  }
}

void probe(std::span<char*> words) {
  const std::map<std::string_view, void (*)(const Context&)> commands{
      {"count", count_gpus},
      {"threads", use_threads},
      {"unbound", forget_to_bind},
      {"second-gpu", use_second_gpu},
      {"device", find_device},
      {"memory", fill_pool},
      {"nccl", use_nccl},
      {"pause", use_nccl_after_a_pause},
      {"stall", wait_for_no_sender},
      {"sum", sum_once},
      {"finalize", sum_and_finalize},
      {"leave", leave_early},
      {"random", compare_random_values},
      {"add-speed", measure_add_kernel},
      {"sum-calls", count_sum_calls},
      {"two-groups", sum_in_two_groups},
      {"on-stream", sum_on_stream},
      {"fail-on-stream", fail_during_sum},
      {"scratch", sum_without_room},
      {"sum-speed", measure_allreduce}};
  expect(!words.empty() && commands.contains(words[0]), "usage: gpu_probe COMMAND");
  // A copy that is gone before the job ends, as Python's is.
  const auto copy = std::make_unique<Context>(dist_init({.seed = 1}));
  const Context& dist = *copy;
  set_variables(dist, words.subspan(1));
  commands.at(words[0])(dist);
}

}  // namespace
}  // namespace distinit::test

int main(int argc, char** argv) try {
  distinit::test::probe(std::span(argv + 1, argc - 1));
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
