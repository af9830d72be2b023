#pragma once

#include <exception>
#include <stdexcept>
#include <string>

namespace distinit {

enum class ErrorKind {
  input,       ///< A bad option, argument or file.
  system,      ///< MPI, the driver or the operating system refused.
  mismatch,    ///< Ranks made different collective calls.
  divergence,  ///< Ranks hold different bits where they should agree.
  timeout,     ///< A rank did not arrive in time. The job cannot go on.
  rank_left,   ///< A rank ended while others needed it. The job cannot go on.
};

/// What every distinit call throws. A collective call throws the same one on every rank.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

/// Gives up on this rank: logs `error` once for the whole job, however many ranks caught it, and
/// returns the status for `main` to return (2 for `ErrorKind::input`, else 1).
[[nodiscard]] int report_failure(const std::exception& error) noexcept;

}  // namespace distinit
