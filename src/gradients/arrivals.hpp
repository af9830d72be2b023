#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace distinit::detail {

/// Guesses from earlier steps when a gradient of a rank's last leaf is final. The guess is checked
/// by value, since a framework's version counter misses writes through `.data`.
class Arrivals {
 public:
  /// A turn is a place in the order of arrival. Ranks take the latest that any of them has seen.
  static constexpr std::uint32_t changed = std::numeric_limits<std::uint32_t>::max();

  explicit Arrivals(std::size_t gradients = 0) : gradients_(gradients) {}

  void begin_step();

  /// Returns whether the gradient is probably final, and should be sent.
  [[nodiscard]] bool arrive(std::size_t index);
  [[nodiscard]] bool was_sent(std::size_t index) const { return gradients_[index].was_sent; }
  /// When the leaf has ended, with whether its values differ from those that were sent.
  void check(std::size_t index, bool has_changed);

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
  };

  std::vector<Gradient> gradients_;
  std::uint32_t last_turn_ = 0;
};

}  // namespace distinit::detail
