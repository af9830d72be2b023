#pragma once

#include <cstdint>
#include <distinit/options.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Parsers for the options whose values have a syntax. Each returns nothing for invalid text, and
// `to_text` gives the normalized spelling.

namespace distinit::detail {

inline constexpr int max_gpus = 1024;
inline constexpr int max_threads = 65536;

/// The value of the option `gpus`. The kinds are "auto", "none", a list, "free" and "free:0.5".
struct GpuRequest {
  enum class Kind { automatic, none, listed, emptiest, free_enough };

  Kind kind = Kind::automatic;
  /// For `listed`: indices, and UUIDs or their prefixes.
  std::vector<std::string> entries{};
  /// For `free_enough`: more than this share of the memory must be free.
  double free_share = 0;
  /// The UUIDs or prefixes of the option `exclude_gpus`.
  std::vector<std::string> excluded{};
};

[[nodiscard]] std::optional<GpuRequest> parse_gpu_request(std::string_view text);
/// Accepts only "none" and a list of UUIDs, since an index would name a GPU on every host.
[[nodiscard]] std::optional<GpuRequest> parse_excluded_gpus(std::string_view text);
[[nodiscard]] std::string to_text(const GpuRequest& request);
/// Combines the options `gpus` and `exclude_gpus`, which must be valid.
[[nodiscard]] GpuRequest gpu_request_of(const Options& options);

/// The value of `gpu_memory_limit`. At most one field is set, and neither means no limit.
struct MemoryLimit {
  std::uint64_t bytes = 0;
  double percent = 0;

  /// Returns the limit on a GPU of `total` bytes, or 0 for no limit.
  [[nodiscard]] std::uint64_t bytes_of(std::uint64_t total) const;
};

[[nodiscard]] std::optional<MemoryLimit> parse_memory_limit(std::string_view text);
[[nodiscard]] std::string to_text(const MemoryLimit& limit);

/// The value of `stop_signals`.
struct Signals {
  /// The signal numbers, without repeats and in a fixed order.
  std::vector<int> numbers{};
};

[[nodiscard]] std::optional<Signals> parse_signals(std::string_view text);
[[nodiscard]] std::string to_text(const Signals& signals);
/// Returns such as "TERM", for a signal that `parse_signals` accepts.
[[nodiscard]] std::string_view name_of_signal(int number);

[[nodiscard]] std::optional<Seconds> parse_duration(std::string_view text);

[[nodiscard]] std::optional<bool> parse_switch(std::string_view text);

}  // namespace distinit::detail
