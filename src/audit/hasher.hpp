#pragma once

#include <array>
#include <cstddef>
#include <distinit/fingerprint.hpp>
#include <span>
#include <string_view>

namespace distinit::detail {

/// Takes a fingerprint piece by piece. How the bytes are cut into pieces makes no difference.
class Hasher {
 public:
  /// xxHash's inner loop, compiled for one vector width.
  using Kernel = void (*)(void* state, const void* data, std::size_t bytes);

  /// The kernels that this CPU can run, the widest first.
  [[nodiscard]] static std::span<const Kernel> kernels();

  explicit Hasher(Kernel kernel = kernels().front());

  void add(std::span<const std::byte> bytes) { kernel_(state_.data(), bytes.data(), bytes.size()); }
  void add(std::string_view text) { kernel_(state_.data(), text.data(), text.size()); }

  [[nodiscard]] Fingerprint result() const;

 private:
  /// An `XXH3_state_t`, whose header is too costly to include here.
  alignas(64) std::array<std::byte, 640> state_;
  Kernel kernel_;
};

}  // namespace distinit::detail
