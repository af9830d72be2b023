#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string_view>

namespace distinit {

namespace detail {
class JobAudit;
}

/// Checks that the ranks hold the same tensors. With the option `trace`, it also writes the trace
/// that `distinit check` and `distinit diff` compare. The first NaN or infinity in an audited
/// tensor is logged as a warning.
///
/// All `Audit` objects of a job share one trace, and copies are cheap. A rank that audits nothing
/// needs no `Audit`. A tensor in a list is called "name/tensor's name". If either part is empty, it
/// is called by the other.
class Audit {
 public:
  /// Does not communicate. In a child process of a rank it does nothing.
  ///
  /// `replicated` compares the ranks of `group`. For any group but the world, the trace gets those
  /// tensors as records of leaf 0, with the group's name in front: "world/1/weights".
  explicit Audit(const Group& group);

  [[nodiscard]] const Group& group() const noexcept { return group_; }

  /// Collective. Checks that all ranks hold the same names, types, shapes and bits, with one
  /// collective for the whole list. If they do not, all ranks throw `ErrorKind::divergence`. The
  /// message names the step, the tensor, the ranks that differ and the first differing element. All
  /// ranks also throw if the trace cannot be written.
  void replicated(std::int64_t step, std::string_view name, std::span<const TensorView> tensors);

  template <ElementRange Range>
  void replicated(std::int64_t step, std::string_view name, const Range& values) {
    const TensorView tensor = view_of("", values);
    replicated(step, name, std::span(&tensor, 1));
  }

  /// Records values that micro-batch `leaf` produced on this rank. Does not communicate, and is
  /// safe from several threads. The record reaches the trace with the next `replicated`, or when
  /// the job ends. Throws if the leaf is negative, or if a shape does not fit its data. With
  /// `trace`, it also throws in a child process, and when the waiting records have filled the disk.
  void record(std::int64_t step, std::string_view name, int leaf,
              std::span<const TensorView> tensors);

  template <ElementRange Range>
  void record(std::int64_t step, std::string_view name, int leaf, const Range& values) {
    const TensorView tensor = view_of("", values);
    record(step, name, leaf, std::span(&tensor, 1));
  }

 private:
  detail::JobAudit* shared_;
  Group group_;
};

}  // namespace distinit
