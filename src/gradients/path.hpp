#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "collective/channel.hpp"
#include "gradients/gradient_reducer.hpp"
#include "gradients/layout.hpp"

namespace distinit::detail {

/// What does not change between the steps of a `GradientReducer`.
struct GradientSumShape {
  GradientSumShape(const Group& whole, int leaf_count, bool overlaps, Label name);

  /// It refers to this object and to `arguments`.
  [[nodiscard]] Call call(std::string_view arguments) const;
  /// The arguments of the call that sums the gradients.
  [[nodiscard]] std::string describe(const GradientLayout& layout) const;

  Group group;
  int leaves;
  LeafRange own;
  bool overlap;
  StoredLabel label;
};

/// A `GradientReducer`'s work in host memory, or on GPUs. Its calls come one at a time, in turn.
class GradientPath {
 public:
  virtual ~GradientPath() = default;

  virtual void prepare(std::span<const GradientForm> forms,
                       const GradientReducer::Allocate& allocate) = 0;
  virtual void begin(void* stream) = 0;
  [[nodiscard]] virtual bool begin_leaf(int leaf) = 0;
  /// Only between a `begin_leaf` that returned true and its `end_leaf`.
  virtual void offer(std::size_t index, const void* values, void* stream) = 0;
  virtual void end_leaf(int leaf, std::span<const void* const> gradients, void* stream) = 0;
  [[nodiscard]] virtual std::vector<std::shared_ptr<void>> finish() = 0;
  virtual void abandon() noexcept = 0;
};

/// `shape` must outlive them.
[[nodiscard]] std::unique_ptr<GradientPath> make_host_path(const GradientSumShape& shape);
/// Collective. Null, with a warning, if NCCL cannot serve the group.
[[nodiscard]] std::unique_ptr<GradientPath> make_device_path(const GradientSumShape& shape);

// What both need for overlap.

/// Opens `call`. If the ranks' layouts differ, all go back to the first order, and `are_equal` is
/// false. The end of the step then says why they differ.
Task compare_layouts(Channel& channel, const Call& call, int leaves, GradientLayout& layout,
                     bool& are_equal);

/// Collective. A sum in flight runs in a group of its own, so that the program's collectives do not
/// queue behind it. Unlike a group of the program's, it leaves the next call of all ranks one of
/// the parent's.
[[nodiscard]] Group private_copy_of(const Group& parent);

/// Keeps the operation of a sum that is gone, and its memory, until it has finished.
void leave_to_job(Job& job, Work work, std::vector<std::shared_ptr<void>> memory = {});

}  // namespace distinit::detail
