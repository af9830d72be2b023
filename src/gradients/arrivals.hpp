#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/fingerprint.hpp>
#include <limits>
#include <span>
#include <vector>

namespace distinit::detail {

/// Guesses from earlier steps when a gradient of a rank's last leaf is final, and checks the guess.
/// It compares values, since a framework's version counter misses writes through `.data`.
class Arrivals {
 public:
  /// A turn is a place in the order of arrival. Ranks take the latest that any of them has seen.
  static constexpr std::uint32_t changed = std::numeric_limits<std::uint32_t>::max();

  explicit Arrivals(std::size_t gradients = 0) : gradients_(gradients) {}

  void begin_step();

  /// Returns whether the gradient is probably final, and should be sent.
  [[nodiscard]] bool arrive(std::size_t index);
  [[nodiscard]] bool was_sent(std::size_t index) const { return gradients_[index].was_sent; }
  /// With the values that were sent. It is a call of its own, so that the link need not wait for
  /// it.
  void remember(std::size_t index, std::span<const std::byte> values);
  /// With the values that it has when the leaf ends.
  void check(std::size_t index, std::span<const std::byte> values);

  /// For each gradient. It is `changed` for one that was sent too early.
  [[nodiscard]] std::vector<std::uint32_t> turns() const;

 private:
  struct Gradient {
    /// The most writes that a leaf has made, as with several backward passes.
    int usual_writes = 1;
    /// The program has changed it after autograd's last write, as in clipping.
    bool is_edited = false;

    int writes = 0;
    std::uint32_t turn = 0;
    bool was_sent = false;
    Fingerprint sent{};
  };

  std::vector<Gradient> gradients_;
  std::uint32_t last_turn_ = 0;
};

}  // namespace distinit::detail
