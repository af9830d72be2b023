#pragma once

#include <optional>
#include <string>
#include <vector>

// The few calls of the CUDA driver that start-up needs. The driver is loaded with dlopen, so
// libdistinit needs no CUDA to build or run.

namespace distinit::detail {

/// These two do not start CUDA.
[[nodiscard]] bool has_cuda_driver();
[[nodiscard]] bool is_cuda_running();

/// Starts CUDA without creating a context. From then on, CUDA ignores changes to
/// CUDA_VISIBLE_DEVICES. Returns the devices' UUIDs by ordinal, without their prefix "GPU-" or
/// "MIG-". The list is empty if CUDA cannot start.
[[nodiscard]] std::vector<std::string> start_cuda();

/// Returns why CUDA cannot start, or nothing if it starts.
[[nodiscard]] std::optional<std::string> cuda_start_problem();

/// The number of streaming multiprocessors of a device, once CUDA runs.
[[nodiscard]] std::optional<int> cuda_multiprocessor_count(int ordinal);

/// Makes the device's primary context current on this thread, or returns what went wrong.
[[nodiscard]] std::optional<std::string> make_cuda_device_current(int ordinal);

}  // namespace distinit::detail
