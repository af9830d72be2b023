#pragma once

#include <type_traits>

/// Compiles only if the function has no overloads, and exactly this type.
template <class Type>
constexpr bool is(auto address) {
  return std::is_same_v<decltype(address), Type>;
}
