#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace distinit::detail {

/// Predicts when each gradient of a rank's last micro-batch is final, so that it can be sent early.
///
/// Autograd may write a gradient several times, and the program may change it afterwards, as
/// clipping does. This class learns both habits from earlier steps. It also records the order in
/// which the gradients arrive, which becomes the order in which the next step sends them.
class ArrivalTracker {
 public:
  /// The position of a gradient that changed after it had been sent. It sorts behind all others.
  static constexpr std::uint32_t changed = std::numeric_limits<std::uint32_t>::max();

  explicit ArrivalTracker(std::size_t gradients = 0) : gradients_(gradients) {}

  void begin_step();

  /// Notes a write by autograd. Returns true if the gradient is probably final and should be sent.
  [[nodiscard]] bool arrive(std::size_t index);
  [[nodiscard]] bool was_sent(std::size_t index) const { return gradients_[index].was_sent; }
  /// Call this for each gradient after the micro-batch, with whether it differs from what was sent.
  void learn(std::size_t index, bool has_changed);

  /// Each gradient's position in the order of arrival, or `changed`. The ranks take the maximum.
  [[nodiscard]] std::vector<std::uint32_t> positions() const;

 private:
  /// The position of a gradient that was not sent before the micro-batch ended.
  static constexpr std::uint32_t never_arrived = changed - 1;

  struct Gradient {
    /// The most writes that one micro-batch has made so far, as with several backward passes.
    int usual_writes = 1;
    /// The program has changed this gradient after autograd's last write, so it is not sent early.
    bool is_edited = false;

    // These describe the current step.
    int writes = 0;
    std::uint32_t position = 0;
    bool was_sent = false;
  };

  std::vector<Gradient> gradients_;
  std::uint32_t last_position_ = 0;
};

}  // namespace distinit::detail
