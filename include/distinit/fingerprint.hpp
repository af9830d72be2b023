#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string>

// Nothing here communicates. A fingerprint is the same on any CPU and in every release.

namespace distinit {

/// The 128-bit XXH3 hash of some bytes. It detects accidental differences, but is not a
/// cryptographic hash.
struct Fingerprint {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  /// 32 hexadecimal digits, as `xxh128sum` prints them.
  [[nodiscard]] std::string hex() const;

  friend bool operator==(const Fingerprint&, const Fingerprint&) = default;
};

/// A hash of every byte. Does not communicate.
[[nodiscard]] Fingerprint fingerprint(std::span<const std::byte> bytes);

template <ElementRange Range>
[[nodiscard]] Fingerprint fingerprint(const Range& values) {
  return fingerprint(std::span<const std::byte>(std::as_bytes(std::span(values))));
}

/// The hash of the tensors' bytes, laid end to end. Names, types and shapes do not affect it.
[[nodiscard]] Fingerprint fingerprint(std::span<const TensorView> tensors);

}  // namespace distinit
