#pragma once

#include <cstdint>
#include <distinit/group.hpp>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string_view>

// Not part of the public API.

namespace distinit::detail {

/// Collective. Tries to do the work of `Audit::replicated` without copying tensors from the GPU.
/// The views may point to any memory, and those on the GPU are read after `stream`'s earlier work.
///
/// Returns true if the ranks agree and nothing has to be logged or traced. Otherwise every rank
/// must go on to `Audit::replicated`, with copies in host memory. A rank may also go there at once.
[[nodiscard]] bool audit_on_gpus(const Group& group, std::int64_t step, std::string_view name,
                                 std::span<const TensorView> tensors, void* stream);

}  // namespace distinit::detail
