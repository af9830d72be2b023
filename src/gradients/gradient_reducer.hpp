#pragma once

#include <cstddef>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "reduce/gradient_form.hpp"

namespace distinit::detail {

/// Sums lists of gradients in the tree of `TreeSum`. A step calls the members in their order here,
/// and `abandon` if it is left before its end.
///
/// With overlap, the gradients of a rank's last leaf are sent as they arrive. Nobody can know then
/// that they are final, so each is compared when the leaf ends, and summed again if it has changed.
///
/// A `stream` is the framework's current one, if the sum runs on GPUs.
class GradientReducer {
 public:
  /// Takes device memory from the framework, for work on the current stream.
  using Allocate = std::function<std::shared_ptr<void>(std::size_t bytes)>;

  virtual ~GradientReducer() = default;

  /// Collective. Returns whether the step's gradients and totals are on the rank's GPU, and not in
  /// host memory. `obstacle` is why this rank's cannot be, or empty. If any rank has a GPU and the
  /// host is chosen, one warns.
  [[nodiscard]] virtual bool choose_gpus(std::string_view obstacle) = 0;

  /// Waits for what is in flight of a step that was abandoned. Its errors are this rank's alone. On
  /// GPUs, the totals lie in the last memory that it allocates.
  virtual void prepare(std::span<const GradientForm> forms, const Allocate& allocate) = 0;
  /// Collective with overlap, or on GPUs.
  virtual void begin(void* stream) = 0;

  /// Returns whether this leaf's gradients should be offered as they arrive.
  [[nodiscard]] virtual bool begin_leaf(int leaf) = 0;
  /// Autograd has written to gradient number `index`. Safe from several threads. On a GPU, `values`
  /// must last until `finish` has returned.
  virtual void offer(std::size_t index, const void* values, void* stream) = 0;
  /// Null stands for zeros. The last leaf's gradients must last until `finish` has returned.
  virtual void end_leaf(int leaf, std::span<const void* const> gradients, void* stream) = 0;

  /// Collective. Returns the totals, which are not written again while anyone holds them.
  [[nodiscard]] virtual std::vector<std::shared_ptr<void>> finish() = 0;

  /// Never blocks. All ranks must leave the step, since some of its data may have been sent.
  virtual void abandon() noexcept = 0;
};

/// Does not communicate.
[[nodiscard]] std::unique_ptr<GradientReducer> make_gradient_reducer(const Group& group, int leaves,
                                                                     bool overlap, Label label);

}  // namespace distinit::detail
