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

/// The exception that distinit's calls throw. A collective call throws the same error on every
/// rank.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

/// Call this from the `catch` block of `main`. It ends this rank's part in the job, and logs
/// `error` once, however many ranks have caught it. Returns the exit status for `main`: 2 for
/// `ErrorKind::input`, and otherwise 1.
[[nodiscard]] int report_failure(const std::exception& error) noexcept;

}  // namespace distinit
