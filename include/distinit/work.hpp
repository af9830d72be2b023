#pragma once

#include <memory>

namespace distinit {

namespace detail {
struct Operation;
}

/// An operation in flight. Leave its buffers alone, and keep them alive, until it has finished.
///
/// A group's collectives run in the order in which they were started, and may be waited for in any
/// order. They advance while you compute if MPI runs with `MPI_THREAD_MULTIPLE`, as it does when
/// `dist_init()` starts it. Otherwise they advance whenever this rank tests or waits for anything.
class [[nodiscard]] Work {
 public:
  /// One that has finished.
  Work() noexcept;
  /// Not part of the public API.
  explicit Work(std::unique_ptr<detail::Operation> operation) noexcept;

  Work(Work&&) noexcept;
  /// These two wait for an unfinished operation, and log an error that nobody has seen.
  Work& operator=(Work&&) noexcept;
  ~Work();

  /// Whether it has finished. Does not block. Throws as `wait` does; a loop that only tests has the
  /// same deadline.
  [[nodiscard]] bool test();

  /// Returns once it has finished. Throws what the blocking call would have, each time.
  void wait();

  /// Not part of the public API. Null for a blocking collective's.
  [[nodiscard]] const detail::Operation* operation() const noexcept { return operation_.get(); }

 private:
  std::unique_ptr<detail::Operation> operation_;
};

}  // namespace distinit
