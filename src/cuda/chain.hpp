#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <distinit/dtype.hpp>

#include "reduce/arithmetic.hpp"

// The one kernel of the sums. The host can run its threads too, which is how tests do without a
// GPU.

namespace distinit::detail::cuda {

/// result = partials[0] + (partials[1] + (... + last)), element by element and in one pass. These
/// are the merges that one more input allows in the tree. `result` may be any of the inputs.
struct Chain {
  /// The depth of a tree of 2^31 leaves.
  static constexpr int max_partials = 31;

  /// In the wide type. The kernel's threads cannot call std::array's members.
  const void* partials[max_partials] = {};
  int partial_count = 0;
  /// Null stands for zeros.
  const void* last = nullptr;
  void* result = nullptr;
  /// At least one of the two is the wide type.
  DType last_type = DType::float32;
  DType result_type = DType::float32;
  std::size_t elements = 0;
  /// Whether every pointer allows 16-byte accesses. `launch_chain` sets it.
  bool aligned = false;
};

/// The type in which `dtype` is added.
constexpr DType wide_type(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

inline constexpr std::size_t vector_bytes = 16;

template <class T, int Count>
struct alignas(sizeof(T) * Count) Pack {
  T values[Count];
};

template <class T, int Count>
DISTINIT_HOST_DEVICE inline Pack<T, Count> pack_at(const void* buffer, std::size_t first) {
  return *reinterpret_cast<const Pack<T, Count>*>(static_cast<const T*>(buffer) + first);
}

template <class In, class Out, int Count>
DISTINIT_HOST_DEVICE inline void add_pack(const Chain& chain, std::size_t first) {
  Pack<In, Count> last{};
  if (chain.last != nullptr) last = pack_at<In, Count>(chain.last, first);
  Pack<Wide<In>, Count> sum{};
  for (int i = 0; i < Count; ++i) sum.values[i] = widened(last.values[i]);
  for (int partial = chain.partial_count - 1; partial >= 0; --partial) {
    const auto lower = pack_at<Wide<In>, Count>(chain.partials[partial], first);
    for (int i = 0; i < Count; ++i) sum.values[i] = lower.values[i] + sum.values[i];
  }
  Pack<Out, Count> result{};
  for (int i = 0; i < Count; ++i) result.values[i] = narrowed<Out>(sum.values[i]);
  *reinterpret_cast<Pack<Out, Count>*>(static_cast<Out*>(chain.result) + first) = result;
}

/// A thread takes one vector of an aligned chain, and else one element.
template <class In, class Out>
DISTINIT_HOST_DEVICE inline void add_share(const Chain& chain, std::size_t thread) {
  constexpr int lanes = vector_bytes / sizeof(Wide<In>);
  const std::size_t first = chain.aligned ? thread * lanes : thread;
  const std::size_t end = first + (chain.aligned ? lanes : 1);
  if (chain.aligned && end <= chain.elements) {
    add_pack<In, Out, lanes>(chain, first);
    return;
  }
  for (std::size_t i = first; i < end && i < chain.elements; ++i) add_pack<In, Out, 1>(chain, i);
}

DISTINIT_HOST_DEVICE inline void run_chain_thread(const Chain& chain, std::size_t thread) {
  if (chain.last_type == DType::float64) {
    add_share<double, double>(chain, thread);
  } else if (chain.last_type == DType::float16) {
    add_share<Float16, float>(chain, thread);
  } else if (chain.last_type == DType::bfloat16) {
    add_share<BFloat16, float>(chain, thread);
  } else if (chain.result_type == DType::float16) {
    add_share<float, Float16>(chain, thread);
  } else if (chain.result_type == DType::bfloat16) {
    add_share<float, BFloat16>(chain, thread);
  } else {
    add_share<float, float>(chain, thread);
  }
}

/// Queues the kernel on `stream`, which is a cudaStream_t.
[[nodiscard]] cudaError_t launch_chain(Chain chain, void* stream);

}  // namespace distinit::detail::cuda
