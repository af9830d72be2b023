#pragma once

#include <span>
#include <string>

#include "device/plugin.hpp"
#include "facts/shared_library.hpp"
#include "support/hidden.hpp"

// NVIDIA's libraries are loaded at run time, with the types that their headers declare.

#define DISTINIT_TEXT_OF(name) #name
/// A member that points to the function `name` in the member `library`. A header may define `name`
/// as a macro for one of the function's versions, so it is expanded first.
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

/// These are `Plugin`'s.
[[nodiscard]] Driver& load_driver();
[[nodiscard]] Nccl& load_nccl(std::span<const std::string> paths);

/// Of a number such as 13000.
[[nodiscard]] inline std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace distinit::detail::device
