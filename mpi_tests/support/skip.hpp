#pragma once

#include <string_view>

namespace distinit::test {

/// The exit status that CTest lists as skipped.
inline constexpr int skipped_status = 77;

/// Ends the running test case, and the others go on. Unless one fails, the program then counts as
/// skipped. The `launch` program has no cases, and exits at once.
[[noreturn]] void skip(std::string_view reason);

}  // namespace distinit::test
