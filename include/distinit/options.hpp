#pragma once

#include <chrono>
#include <cstdint>
#include <distinit/detail/abi.hpp>
#include <distinit/log.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace distinit {

/// How a rank's own seed is derived from the master seed.
enum class SeedDerivation {
  offset,  ///< Master seed plus rank.
  hashed,  ///< Neighbouring master seeds share no rank seed.
  shared,  ///< The master seed itself, so that all ranks draw alike.
};

/// What happens on a host with more ranks than GPUs.
enum class GpuOverflow {
  hide_rank,  ///< The ranks past the last GPU see none.
  hide_host,  ///< The whole host runs on the CPU.
  share,      ///< Neighbouring ranks share a GPU.
  error,      ///< Every rank throws.
};

/// Which of the host's GPUs a rank can see.
enum class GpuVisibility {
  narrow,  ///< The rank sees only its own GPUs.
  select,  ///< All stay visible, and the rank's own is made current.
};

/// With `cores`, each rank gets whole cores of its own, near its GPU.
enum class Bind { none, cores };

using Seconds = std::chrono::duration<double>;

/// The options of `dist_init()`. A field that is not set takes the value of its `DISTINIT_*`
/// variable. Without that variable it takes rank 0's value, or else its default.
struct DISTINIT_STRING_ABI Options {
  /// The master seed. By default rank 0 draws one and prints it.
  std::optional<std::uint64_t> seed{};
  std::optional<SeedDerivation> seed_derivation{};
  /// Turns on the libraries' deterministic switches, and makes one intra-op thread the default.
  std::optional<bool> deterministic{};
  /// Which GPUs the job may use: "auto", "none", "-1", indices or UUIDs such as "1,2", "free" or
  /// "free:0.5".
  std::optional<std::string> gpus{};
  /// How many GPUs each rank gets.
  std::optional<int> gpus_per_rank{};
  std::optional<GpuOverflow> gpu_overflow{};
  std::optional<GpuVisibility> gpu_visibility{};
  /// "none", MiB such as "4096", a size such as "4GiB", or a share such as "50%".
  std::optional<std::string> gpu_memory_limit{};
  /// Off makes TensorFlow and JAX take their GPU memory at the start.
  std::optional<bool> gpu_memory_growth{};
  /// Off means one intra-op and one inter-op thread.
  std::optional<bool> allow_parallel_threads{};
  /// A thread count, or 0 to let distinit choose one.
  std::optional<int> intra_op_threads{};
  std::optional<int> inter_op_threads{};
  std::optional<Bind> bind{};
  /// The deadline for start-up. Zero is no limit.
  std::optional<Seconds> init_timeout{};
  /// How long a collective waits for a rank. Zero is no limit.
  std::optional<Seconds> collective_timeout{};
  /// The folder, on rank 0's host, for the audit trace.
  std::optional<std::string> trace{};
  std::optional<LogLevel> log_level{};
  /// Off keeps the libraries from multiplying floats as TensorFloat-32. On leaves the choice to
  /// your program. With `deterministic`, the default is off.
  std::optional<bool> tf32{};
  /// Signals that make `should_stop` true instead of ending the rank, such as "TERM,USR1"; or
  /// "none".
  std::optional<std::string> stop_signals{};
  /// Makes PyTorch, LibTorch, NumPy and libm give the same bits on any x86-64 CPU with AVX2.
  std::optional<bool> portable{};
  /// A result that is known to be wrong, or to depend on the layout, is an error. Off makes it a
  /// warning.
  std::optional<bool> strict{};
  /// Every that many steps, a second rank computes one micro-batch again, to find hardware that
  /// computes wrongly. 0 is off. Only training in Python supports it.
  std::optional<int> spot_check{};
  /// The UUIDs of GPUs that no rank may get, separated by commas; or "none".
  std::optional<std::string> exclude_gpus{};
};

/// Options as text, usually from a command line. `dist_init()` parses and checks the values, so a
/// bad value on one rank is an error on every rank.
class DISTINIT_STRING_ABI DISTINIT_VECTOR_ABI Flags {
 public:
  using Entry = std::pair<std::string, std::string>;

  Flags() = default;

  /// Moves distinit's flags, such as `--seed 42`, out of the command line. Stops at `--`.
  Flags(int& argc, char** argv);

  /// Sets one option by its field name: `set("gpu_overflow", "share")`.
  void set(std::string name, std::string value) {
    entries_.emplace_back(std::move(name), std::move(value));
  }

  [[nodiscard]] const std::vector<Entry>& entries() const noexcept { return entries_; }

  /// The flags' part of a `--help` text.
  [[nodiscard]] static std::string help();

 private:
  std::vector<Entry> entries_;
};

}  // namespace distinit
