#pragma once

#include <sys/random.h>

#include <cerrno>
#include <cstdint>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {

/// Random bits from the operating system, for a seed that the user has not given and for unique
/// names. std::random_device would first probe the CPU, which is slow in a virtual machine.
[[nodiscard]] inline std::uint64_t random_bits() {
  std::uint64_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0)
    fail(ErrorKind::system, "the system gives no random bits: {}", system_message(errno));
  return bits;
}

}  // namespace distinit::detail
