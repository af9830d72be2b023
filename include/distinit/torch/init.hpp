#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdint>
#include <distinit/collectives.hpp>
#include <distinit/context.hpp>
#include <distinit/detail/step_driver.hpp>
#include <distinit/detail/strict.hpp>
#include <distinit/error.hpp>
#include <distinit/log.hpp>
#include <distinit/random.hpp>
#include <distinit/sum.hpp>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

// Only a LibTorch built with CUDA has the first of these.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#define DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
#endif

// Applies a rank's plan to LibTorch: its threads, device, seed and deterministic switches. It also
// reseeds LibTorch for each leaf (micro-batch).

namespace distinit::torch {

namespace detail {

inline bool runs_on_gpu(const Context& dist) { return !dist.gpus().empty() && at::hasCUDA(); }

inline at::Device device_of(const Gpu& gpu) {
  return {at::kCUDA, static_cast<at::DeviceIndex>(gpu.ordinal)};
}

/// Returns the generators of the CPU and of this rank's GPUs. `at::manual_seed` is avoided, since
/// it would start CUDA even on a rank without a GPU, and seed other ranks' GPUs.
inline std::vector<at::Generator> generators_of(const Context& dist) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  if (!runs_on_gpu(dist)) return generators;
  for (const Gpu& gpu : dist.gpus())
    generators.push_back(at::globalContext().defaultGenerator(device_of(gpu)));
  return generators;
}

inline void seed_generators(const Context& dist, std::uint64_t seed) {
  for (at::Generator& generator : generators_of(dist)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

inline void seed_for_leaf(const Context& dist, std::int64_t step, int leaf, std::string_view name) {
  RandomStream stream =
      RandomStream(dist, name.empty() ? "torch" : "torch/" + std::string(name))
          .for_leaf(static_cast<std::uint64_t>(step), static_cast<std::uint64_t>(leaf));
  seed_generators(dist, stream());

  // The CPU's generator keeps only 32 bits of a seed. Among 77,000 leaves, two would then share
  // their dropout masks with a probability of one half. So its whole state is filled instead.
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  const std::lock_guard lock(generator.mutex());
  auto* const cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  for (std::uint32_t& word : data.state_) word = static_cast<std::uint32_t>(stream());
  engine.set_data(data);
  cpu->set_engine(engine);
}

/// Puts the rank's generators back as they were, at the end of the scope.
class GeneratorStateGuard {
 public:
  explicit GeneratorStateGuard(const Context& dist) : generators_(generators_of(dist)) {
    for (at::Generator& generator : generators_) {
      const std::lock_guard lock(generator.mutex());
      states_.push_back(generator.get_state());
    }
  }
  GeneratorStateGuard(const GeneratorStateGuard&) = delete;
  GeneratorStateGuard& operator=(const GeneratorStateGuard&) = delete;

  ~GeneratorStateGuard() {
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const std::lock_guard lock(generators_[i].mutex());
      generators_[i].set_state(states_[i]);
    }
  }

 private:
  std::vector<at::Generator> generators_;
  std::vector<at::Tensor> states_;
};

inline void set_thread_counts(const Context& dist) {
  at::set_num_threads(dist.intra_op_threads());
  try {
    at::set_num_interop_threads(dist.inter_op_threads());
  } catch (const c10::Error&) {
    // LibTorch takes this count once, and gives no way to ask whether it has.
    const auto count = static_cast<int>(at::get_num_interop_threads());
    if (count == dist.inter_op_threads()) return;
    log(LogLevel::warn,
        c10::str("LibTorch's inter-op thread count was already ", count,
                 " and cannot become the planned ", dist.inter_op_threads(),
                 "; set it through inter_op_threads, and call distinit::torch::init() first"));
  }
}

/// Filling would write every new tensor twice, and helps only a program that reads it unset. It is
/// a template, because LibTorch has that switch only from 2.2.
void do_not_fill_new_memory(auto& switches) {
  if constexpr (requires { switches.setDeterministicFillUninitializedMemory(false); })
    switches.setDeterministicFillUninitializedMemory(false);
}

inline void set_deterministic_switches() {
  at::Context& switches = at::globalContext();
  if (!switches.deterministicAlgorithms()) do_not_fill_new_memory(switches);
  switches.setDeterministicAlgorithms(true, /*warn_only=*/false);
  switches.setDeterministicCuDNN(true);
  switches.setBenchmarkCuDNN(false);
}

/// Refuses a switch that the program has set against `deterministic`.
inline void require_deterministic_switches(const Context& dist) {
  const at::Context& switches = at::globalContext();
  std::string_view problem;
  if (!switches.deterministicCuDNN()) problem = "setDeterministicCuDNN is false";
  if (switches.benchmarkCuDNN()) problem = "setBenchmarkCuDNN is true";
  if (!switches.deterministicAlgorithms() || switches.deterministicAlgorithmsWarnOnly())
    problem = "setDeterministicAlgorithms is false, or only warns";
  if (problem.empty()) return;
  distinit::detail::refuse_if_strict(
      dist, "deterministic switches",
      c10::str("deterministic is on, but LibTorch's ", problem,
               ", so the results would not repeat; call distinit::torch::init() first, and leave "
               "that switch alone"));
}

/// Refuses a request for TF32 that the option `tf32` would override.
inline void require_no_tf32_request(const Context& dist) {
  if (at::globalContext().float32MatmulPrecision() == at::Float32MatmulPrecision::HIGHEST) return;
  distinit::detail::refuse_if_strict(
      dist, "tf32",
      "the program has asked LibTorch for TensorFloat-32, but the option tf32 is off; set tf32=on, "
      "or DISTINIT_TF32=on, which repeats exactly too");
}

/// Each step calls this, since the program may have changed a switch after `init`.
inline void require_switches_as_set_up(const Context& dist) {
  if (dist.options().deterministic.value_or(false)) require_deterministic_switches(dist);
  if (!dist.options().tf32.value_or(true)) require_no_tf32_request(dist);
}

inline void forbid_tf32(const Context& dist) {
  require_no_tf32_request(dist);
  // Unlike cuBLAS's own switch, this setting also applies to oneDNN.
  at::globalContext().setFloat32MatmulPrecision("highest");
  at::globalContext().setAllowTF32CuDNN(false);
}

inline void limit_allocator(const Gpu& gpu) {
  if (gpu.memory_limit_bytes == 0) return;
#ifdef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
  if (gpu.memory_bytes != 0) {
    // The allocator accepts a limit only after it has started, which the first tensor causes.
    static_cast<void>(at::empty({1}, at::TensorOptions(device_of(gpu))));
    const double share =
        static_cast<double>(gpu.memory_limit_bytes) / static_cast<double>(gpu.memory_bytes);
    c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(share, 1.0),
                                                       device_of(gpu).index());
    return;
  }
#endif
  log(LogLevel::warn,
      "gpu_memory_limit does not cap LibTorch: that needs NVML, for the GPU's size, and a program "
      "compiled with CUDA's headers on its include path");
}

/// Portable mode redirects `userEnabledMkldnn` so that it returns false. That fails if LibTorch is
/// linked statically.
inline void require_portable() {
  if (!at::globalContext().userEnabledMkldnn()) return;
  throw Error(
      ErrorKind::input,
      "portable mode is not available: LibTorch is part of the program; link its shared libraries");
}

inline void set_up(const Context& dist) {
  if (dist.options().portable.value_or(false)) require_portable();
  set_thread_counts(dist);
  if (dist.options().deterministic.value_or(false)) set_deterministic_switches();
  if (!dist.options().tf32.value_or(true)) forbid_tf32(dist);
  if (runs_on_gpu(dist)) {
    for (const Gpu& gpu : dist.gpus()) limit_allocator(gpu);
    c10::impl::getDeviceGuardImpl(at::kCUDA)->setDevice(device_of(dist.gpus().front()));
  }
  seed_generators(dist, dist.seed());
}

inline void report_unused_gpus(const Context& dist) {
  const double unused = !dist.gpus().empty() && !runs_on_gpu(dist) ? 1 : 0;
  const auto ranks = static_cast<int>(exact_sum(dist, std::span(&unused, 1), "unused GPUs"));
  if (ranks == 0 || dist.rank() != 0) return;
  log(LogLevel::warn, c10::str("this LibTorch has no working CUDA, so the CPU is used on ", ranks,
                               ranks == 1 ? " rank that has" : " ranks that have",
                               " a GPU; build against a LibTorch with CUDA, or set gpus=none"));
}

}  // namespace detail

/// This rank's first GPU if it has one that LibTorch can use, else the CPU. Does not communicate.
[[nodiscard]] inline at::Device device(const Context& dist) {
  return detail::runs_on_gpu(dist) ? detail::device_of(dist.gpus().front()) : at::Device(at::kCPU);
}

/// Collective; call it before any other use of LibTorch. Gives LibTorch this rank's thread counts,
/// seed, device and memory limit, and with `deterministic` sets its switches. Returns the device.
/// Only the first call does anything. If LibTorch refuses on one rank, all throw.
inline at::Device init(const Context& dist) {
  [[maybe_unused]] static const bool done = [&] {
    on_every_rank(dist, [&] { detail::set_up(dist); }, "distinit::torch::init");
    detail::report_unused_gpus(dist);
    return true;
  }();
  return device(dist);
}

/// Makes LibTorch's next draws, such as dropout masks, a function of the master seed, `step` and
/// `leaf`, whichever rank computes the leaf. Does not communicate. Throws if that leaf was just
/// seeded, since its draws would repeat.
inline void seed_leaf(const Context& dist, std::int64_t step, int leaf) {
  distinit::detail::note_seeding(dist, step, leaf);
  detail::seed_for_leaf(dist, step, leaf, "");
}

/// The same for one of several passes of a step, whose draws differ by the name of their `stream`.
inline void seed_leaf_in_stream(const Context& dist, std::int64_t step, int leaf,
                                std::string_view stream) {
  detail::seed_for_leaf(dist, step, leaf, stream);
}

}  // namespace distinit::torch
