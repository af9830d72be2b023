#include <algorithm>
#include <chrono>
#include <functional>

#include "cuda/chain.hpp"
#include "gpu/device_array.hpp"
#include "gpu/measurements.hpp"
#include "gpu/probe.hpp"

namespace distinit::test {
namespace {

/// Far more than any GPU's cache holds.
constexpr std::size_t buffer_bytes = std::size_t{512} << 20U;

/// The median seconds of each of two works, run in turn.
std::array<double, 2> race(const std::array<std::function<void()>, 2>& works) {
  using Clock = std::chrono::steady_clock;
  constexpr int rounds = 11;
  constexpr int repeats = 8;
  std::array<std::vector<double>, 2> seconds;
  for (int turn = 0; turn < 2 * rounds; ++turn) {
    const auto start = Clock::now();
    for (int i = 0; i < repeats; ++i) works.at(turn % 2)();
    must(cudaStreamSynchronize(nullptr));
    seconds.at(turn % 2).push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  for (std::vector<double>& times : seconds) std::ranges::sort(times);
  return {seconds[0][rounds / 2] / repeats, seconds[1][rounds / 2] / repeats};
}

}  // namespace

void measure_add_kernel(const Context& dist) {
  const std::vector<float> ones(buffer_bytes / sizeof(float), 1.0F);
  const DeviceArray partial(dist, ones);
  const DeviceArray leaf(dist, ones);
  const DeviceArray copy(dist, ones);
  const detail::cuda::Chain chain{.partials = {partial.span().data()},
                                  .partial_count = 1,
                                  .last = leaf.span().data(),
                                  .result = partial.span().data(),
                                  .elements = ones.size()};
  const auto [adding, copying] =
      race({[&] { must(launch_chain(chain, nullptr)); },
            [&] {
              must(cudaMemcpyAsync(copy.span().data(), leaf.span().data(), buffer_bytes,
                                   cudaMemcpyDefault, nullptr));
            }});
  // Bytes read and written: adding touches three buffers, copying two.
  const double ours = 3e-9 * buffer_bytes / adding;
  const double theirs = 2e-9 * buffer_bytes / copying;
  const std::string result =
      fmt::format("{:.0f} GB/s, {:.0f}% of a copy's {:.0f}", ours, 100 * ours / theirs, theirs);
  expect(ours >= 0.85 * theirs, result + "; the target is 85%");
  say(dist, result);
}

void measure_allreduce(const Context& dist) {
  const DeviceArray zeros(dist, std::vector<double>(buffer_bytes / 4 / sizeof(double)));
  const std::span<double> values = zeros.span();
  const cuda::Communicator world = cuda::world_communicator(dist);
  const auto [ours, theirs] =
      race({[&] { cuda::allreduce_sum(dist, values, nullptr); },
            [&] {
              world.check(ncclAllReduce(values.data(), values.data(), values.size(), ncclDouble,
                                        ncclSum, world.handle(), nullptr));
              world.synchronize(nullptr);
            }});
  if (dist.rank() != 0) return;
  say(dist, fmt::format("{:.2f} ms for {} MiB, {:.2f} times ncclAllReduce", 1e3 * ours,
                        values.size_bytes() >> 20U, ours / theirs));
}

}  // namespace distinit::test
