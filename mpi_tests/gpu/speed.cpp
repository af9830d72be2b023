#include <algorithm>
#include <chrono>
#include <functional>

#include "device/gpu.hpp"
#include "device/launches.hpp"
#include "device/plan_runner.hpp"
#include "gpu/device_array.hpp"
#include "gpu/measurements.hpp"
#include "gpu/probe.hpp"

namespace distinit::test {
namespace {

namespace core = detail::device;

constexpr std::size_t gib = std::size_t{1} << 30U;

/// Memory that is never read, so that it need not come from the host.
class Zeros {
 public:
  explicit Zeros(std::size_t bytes) {
    must(cudaMalloc(&data_, bytes));
    must(cudaMemsetAsync(data_, 0, bytes, nullptr));
  }
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;
  ~Zeros() { cudaFree(data_); }

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
};

/// The median seconds of each of two works, run in turn.
std::array<double, 2> race(const std::array<std::function<void()>, 2>& works, int repeats) {
  using Clock = std::chrono::steady_clock;
  constexpr int rounds = 11;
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

/// The bytes that a merge of `inputs` reads and writes in a second, over those of a copy.
double share_of_a_copy(const Context& dist, DType dtype, int inputs) {
  // Far more than any GPU's cache holds.
  constexpr std::size_t bytes = gib / 4;
  const Zeros memory((inputs + 1) * bytes);
  const auto buffer = [&](int index) { return memory.as<std::byte>() + index * bytes; };
  detail::Merge merge{
      dtype, Op::sum, {}, {detail::address_of(buffer(inputs))}, bytes / size_of(dtype)};
  for (int i = 0; i < inputs; ++i)
    merge.inputs.push_back({detail::address_of(buffer(i)), {i, i + 1}});
  core::Driver& driver = core::OwnGpu::of(dist).driver();
  const auto [adding, copying] = race(
      {[&] { launch(driver, {&merge, 1}, nullptr); },
       [&] { must(cudaMemcpyAsync(buffer(1), buffer(0), bytes, cudaMemcpyDefault, nullptr)); }},
      16);
  return (inputs + 1) / adding / (2 / copying);
}

}  // namespace

void measure_add_kernel(const Context& dist) {
  cuda::bind_thread(dist);
  std::string result = "of a copy's bandwidth:";
  double lowest = 1;
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int inputs : {2, 8}) {
      const double share = share_of_a_copy(dist, dtype, inputs);
      result += fmt::format(" {:.0f}% ({} x {})", 100 * share, inputs, name_of(dtype));
      lowest = std::min(lowest, share);
    }
  }
  say(dist, result);
  expect(lowest >= 0.85, "the target is 85%");
}

void measure_allreduce(const Context& dist) {
  cuda::bind_thread(dist);
  // Ranks that share a GPU talk through sockets.
  const std::size_t bytes = std::getenv("NCCL_HOSTID") != nullptr ? gib / 16 : gib;
  const Zeros zeros(bytes);
  const std::span values(zeros.as<float>(), bytes / sizeof(float));
  const cuda::Communicator world = cuda::world_communicator(dist);
  const auto [ours, theirs] =
      race({[&] { cuda::allreduce_sum(dist, values, nullptr); },
            [&] {
              world.check(ncclAllReduce(values.data(), values.data(), values.size(), ncclFloat,
                                        ncclSum, world.handle(), nullptr));
              world.synchronize(nullptr);
            }},
           2);
  if (dist.rank() != 0) return;
  const auto& runner = core::route_of(detail::channel_of(dist)).runner;
  say(dist, fmt::format(
                "{:.2f} ms for {} MiB, {:.2f} times ncclAllReduce; our communicator takes {} MiB",
                1e3 * ours, bytes >> 20U, ours / theirs, runner ? runner->nccl_bytes() >> 20U : 0));
}

void count_sum_calls(const Context& dist) {
  cuda::bind_thread(dist);
  const Zeros zeros(gib);
  cuda::allreduce_sum(dist, std::span(zeros.as<float>(), gib / sizeof(float)), nullptr);
  say(dist, fmt::format("{} groups, {} launches", call_driver("mockCount", "groups"),
                        call_driver("mockCount", "launches")));
}

}  // namespace distinit::test
