#pragma once

#include <string>

#include "device/plugin.hpp"
#include "facts/shared_library.hpp"
#include "support/hidden.hpp"

// The plug-in links neither the CUDA driver nor NCCL. It looks up their functions at run time, and
// takes only the functions' types from their headers.

#define DISTINIT_TEXT_OF(name) #name
/// Declares a struct member that points to the function `name` in the struct's member `library`.
/// cuda.h defines some names as macros, such as cuEventDestroy for cuEventDestroy_v2, so the name
/// is expanded before it is looked up.
// NOLINTBEGIN(bugprone-macro-parentheses): it is the name in a declaration.
#define DISTINIT_BOUND(name) \
  decltype(&::name) name = find_function<decltype(::name)>(library, DISTINIT_TEXT_OF(name))
// NOLINTEND(bugprone-macro-parentheses)

namespace distinit::detail::device {

template <class Signature>
DISTINIT_HIDDEN Signature* find_function(const SharedLibrary& library, const char* name) {
  auto* const function = library.find<Signature>(name);
  if (function == nullptr)
    throw GpuError(fmt::format("NVIDIA's library lacks {}. Install a newer one.", name));
  return function;
}

/// These implement `Plugin::driver` and `Plugin::nccl`.
[[nodiscard]] Driver& load_driver();
[[nodiscard]] Nccl& load_nccl(const std::string& path);

/// Formats a CUDA version number. For example, 12020 becomes "12.2".
[[nodiscard]] inline std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace distinit::detail::device
