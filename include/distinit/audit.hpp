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

/// Checks that ranks agree and, with the `trace` option, writes what `distinit check` and
/// `distinit diff` compare. The first NaN or infinity that it meets is logged as a warning.
///
/// All of a job's share one trace, and copies are cheap. A rank that audits nothing needs none.
/// In a list, a tensor is called "name/its name", or by one of the two if the other is empty.
class Audit {
 public:
  /// Does not communicate. In a child process of a rank it does nothing.
  ///
  /// `replicated` compares the ranks of `group`. For any group but the world, the trace gets those
  /// tensors as records of leaf 0, with the group's name in front: "world/1/weights".
  explicit Audit(const Group& group);

  [[nodiscard]] const Group& group() const noexcept { return group_; }

  /// Collective, and one collective however long the list. Unless all ranks hold the same names,
  /// types, shapes and bits, all throw `ErrorKind::divergence`, naming the step, the tensor, the
  /// odd ranks and the first differing element. All throw too if the trace cannot be written.
  void replicated(std::int64_t step, std::string_view name, std::span<const TensorView> tensors);

  template <ElementRange Range>
  void replicated(std::int64_t step, std::string_view name, const Range& values) {
    const TensorView tensor = view_of("", values);
    replicated(step, name, std::span(&tensor, 1));
  }

  /// Notes values that `leaf` produced on this rank. Does not communicate, and is safe from several
  /// threads: the note reaches the trace with the next `replicated`, or when the job ends. Throws
  /// if the leaf is negative or a shape does not fit its data. With `trace` it also throws in a
  /// child process, and if the notes that wait have filled the disk.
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
