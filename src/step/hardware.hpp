#pragma once

#include <distinit/group.hpp>
#include <optional>
#include <string>

namespace distinit::detail {

/// The properties by which a rank's maths libraries choose their kernels. For the same bits, they
/// must be equal on all ranks of a job, and before and after a resume.
struct RankHardware {
  int intra_op_threads = 1;
  /// Such as "AMD x86-64 AVX2, 32 KiB L1, 512 KiB L2". Portable mode has one text for all CPUs.
  std::string cpu;
  /// Such as "GPU 'NVIDIA H100' with 132 SMs", or "no GPU".
  std::string gpu;
  bool flushes_subnormals = false;

  /// Returns all fields in one line, for a message.
  [[nodiscard]] std::string describe() const;
};

/// Returns nothing unless the option `deterministic` or `portable` is on. The framework supplies
/// `intra_op_threads`, since the program may have changed the count after start-up.
[[nodiscard]] std::optional<RankHardware> hardware_of(const Group& group, int intra_op_threads,
                                                      bool has_tensors_on_gpu);

}  // namespace distinit::detail
