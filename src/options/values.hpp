#pragma once

#include <cstdint>
#include <distinit/options.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The options whose values have a grammar. Each parser gives nothing for text outside it.

namespace distinit::detail {

inline constexpr int max_gpus = 1024;
inline constexpr int max_threads = 65536;

struct GpuRequest {
  enum class Kind { automatic, none, listed, emptiest, free_enough };

  Kind kind = Kind::automatic;
  /// For `listed`: indices, and UUIDs or their prefixes.
  std::vector<std::string> entries{};
  /// For `free_enough`: more than this share of the memory must be free.
  double free_share = 0;
};

[[nodiscard]] std::optional<GpuRequest> parse_gpu_request(std::string_view text);
[[nodiscard]] std::string to_text(const GpuRequest& request);

/// One of the two is set, or neither for no limit.
struct MemoryLimit {
  std::uint64_t bytes = 0;
  double percent = 0;

  /// On a GPU of `total` bytes; 0 is no limit.
  [[nodiscard]] std::uint64_t bytes_of(std::uint64_t total) const;
};

[[nodiscard]] std::optional<MemoryLimit> parse_memory_limit(std::string_view text);
[[nodiscard]] std::string to_text(const MemoryLimit& limit);

struct Signals {
  /// Each once, in a fixed order.
  std::vector<int> numbers{};
};

[[nodiscard]] std::optional<Signals> parse_signals(std::string_view text);
[[nodiscard]] std::string to_text(const Signals& signals);
/// Such as "TERM", for one that `parse_signals` takes.
[[nodiscard]] std::string_view name_of_signal(int number);

[[nodiscard]] std::optional<Seconds> parse_duration(std::string_view text);

[[nodiscard]] std::optional<bool> parse_switch(std::string_view text);

}  // namespace distinit::detail
