#pragma once

#include <memory>

/// A `cudaStream_t` points to this type, so this header needs none of CUDA's.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace distinit {

namespace detail {
struct Operation;
}

/// The handle of an asynchronous operation. Until the operation has finished, keep its buffers
/// alive and do not touch them.
///
/// A group's collectives run in the order in which they were started, and you may wait for them in
/// any order. They advance while you compute if MPI runs with `MPI_THREAD_MULTIPLE`, as it does
/// when `dist_init()` starts it. Otherwise they advance whenever this rank tests or waits for
/// anything.
class [[nodiscard]] Work {
 public:
  /// A `Work` that has already finished.
  Work() noexcept;
  /// Not part of the public API.
  explicit Work(std::unique_ptr<detail::Operation> operation) noexcept;

  Work(Work&&) noexcept;
  /// Assignment and destruction wait for an unfinished operation. If it has failed and neither
  /// `test` nor `wait` has thrown the error, they log it.
  Work& operator=(Work&&) noexcept;
  ~Work();

  /// Whether the operation has finished. Does not block. Throws as `wait` does, and a loop of tests
  /// has the same deadline as a wait.
  [[nodiscard]] bool test();

  /// Returns once the operation has finished. If it has failed, every call throws its error.
  void wait();

  /// Makes the later work of a CUDA stream wait for the operation. The host waits only until all
  /// ranks have made the call and the GPU's work is queued. From then on `test` returns true and
  /// the destructor does not block, but only the streams that have waited may use the buffers,
  /// until you call `wait()`. If the job fails and the GPU does not finish, the process ends, since
  /// an abort would let the stream go on with wrong values.
  ///
  /// It is the same as `wait()` for a send or a receive, and whenever the data goes through the
  /// host.
  void wait(CUstream_st* stream);

  /// Not part of the public API. Null for a blocking collective's.
  [[nodiscard]] const detail::Operation* operation() const noexcept { return operation_.get(); }

 private:
  std::unique_ptr<detail::Operation> operation_;
};

}  // namespace distinit
