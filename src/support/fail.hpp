#pragma once

#include <fmt/format.h>

#include <distinit/error.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "support/hidden.hpp"

// distinit's internal error types, and the functions that throw an error on one rank. Each of
// those functions adds this rank's name to the message.

namespace distinit::detail {

/// An error that every rank throws, so that only one of them should print it.
class SharedError : public Error {
 public:
  SharedError(ErrorKind kind, const std::string& message, bool is_reporter)
      : Error(kind, message), is_reporter_(is_reporter) {}

  /// Whether this rank should print the error. It is true on at most one rank, and on none if the
  /// message has been logged already.
  [[nodiscard]] bool is_reporter() const noexcept { return is_reporter_; }

 private:
  bool is_reporter_;
};

/// The error for a collective call from the wrong thread, process or handler. The call has not
/// begun, so the other ranks know nothing of it and the job can continue.
class RefusedCall : public Error {
 public:
  explicit RefusedCall(const std::string& message) : Error(ErrorKind::input, message) {}
};

/// Sets the name that prefixes this process's messages, such as "rank 3 (node1)".
void set_own_name(std::string name);

/// "rank 3 (node1): message", or the bare message outside a job.
[[nodiscard]] std::string with_own_name(std::string_view message);

/// Undoes `with_own_name`, so that equal messages from several ranks can be merged.
[[nodiscard]] std::string without_own_name(std::string_view message);

/// Throws an `Error` on this rank only. The message should give the value and the remedy.
template <class... Args>
[[noreturn]] DISTINIT_HIDDEN void fail(ErrorKind kind, fmt::format_string<Args...> message,
                                       Args&&... args) {
  throw Error(kind, with_own_name(fmt::format(message, std::forward<Args>(args)...)));
}

template <class... Args>
[[noreturn]] DISTINIT_HIDDEN void fail_input(fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorKind::input, message, std::forward<Args>(args)...);
}

template <class... Args>
[[noreturn]] DISTINIT_HIDDEN void refuse_call(fmt::format_string<Args...> message, Args&&... args) {
  throw RefusedCall(with_own_name(fmt::format(message, std::forward<Args>(args)...)));
}

}  // namespace distinit::detail
