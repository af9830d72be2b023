#pragma once

#include <optional>
#include <string>
#include <vector>

// The CUDA driver through dlopen, so that the core needs no CUDA to build or run.

namespace distinit::detail {

/// These two do not start CUDA.
[[nodiscard]] bool has_cuda_driver();
[[nodiscard]] bool is_cuda_running();

/// Starts CUDA, which freezes CUDA_VISIBLE_DEVICES, but makes no context. Returns its devices'
/// UUIDs by ordinal, without the "GPU-" or "MIG-"; none if it cannot start.
[[nodiscard]] std::vector<std::string> start_cuda();

/// Why CUDA does not start, if it does not.
[[nodiscard]] std::optional<std::string> cuda_start_problem();

/// The number of streaming multiprocessors of a device, once CUDA runs.
[[nodiscard]] std::optional<int> cuda_multiprocessor_count(int ordinal);

/// Makes the device's primary context current on this thread, or returns what went wrong.
[[nodiscard]] std::optional<std::string> make_cuda_device_current(int ordinal);

}  // namespace distinit::detail
