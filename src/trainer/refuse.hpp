#pragma once

#include <fmt/format.h>

#include <distinit/error.hpp>
#include <utility>

namespace trainer {

/// Throws for bad input. Inside `on_every_rank` or `on_rank_zero`, distinit adds the rank.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw distinit::Error(distinit::ErrorKind::input,
                        fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace trainer
