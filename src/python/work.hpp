#pragma once

#include <cstddef>
#include <distinit/detail/device.hpp>
#include <distinit/work.hpp>
#include <memory>
#include <vector>

#include "python/array.hpp"

namespace distinit::python {

/// Python's `_core.Work`: a `Work`, together with the arrays that it uses and the memory for its
/// result. Call its functions, and destroy it, with the GIL held.
///
/// Unlike a `Work`, it never blocks when it is destroyed. If the operation has not finished, its
/// state moves to a registry. A later call frees that state once the operation has finished.
class PendingWork {
 public:
  struct State;

  PendingWork();
  PendingWork(PendingWork&&) noexcept;
  ~PendingWork();

  /// Keeps `array` alive for the operation.
  const Array& keep(Array array);

  /// Returns this many zero bytes, which live as long as the operation.
  [[nodiscard]] std::byte* zeros(std::size_t bytes);

  /// Prepares storage for a result whose rows have `row_shape`, and arrive as `row_bytes` bytes
  /// each. The result goes into `offered` if that has exactly its size.
  [[nodiscard]] detail::Result expect_rows(nb::dlpack::dtype dtype,
                                           std::vector<std::size_t> row_shape,
                                           std::size_t row_bytes,
                                           std::span<std::byte> offered = {});

  /// The storage for that result in an operation on GPUs.
  [[nodiscard]] detail::Destination device_result();

  /// Calls `operation` without the GIL, and takes the `Work` that it returns.
  void start(const auto& operation) {
    {
      const GilReleased released;
      work() = operation();
    }
    free_finished();
  }

  /// Notes the CUDA stream after whose earlier work an operation on GPUs runs.
  void set_stream(Stream stream);
  /// From now on, `test` and `wait` do not wait for the GPU. Instead they make the operation's
  /// stream wait, and `other_stream` too, as `Work::wait` does for one stream.
  void order_on_stream(Stream other_stream);

  [[nodiscard]] bool test();
  void wait();
  /// Makes `callback` the operation's completion callback; see `Progress::when_done`.
  void when_done(void (*callback)());

  /// The result of a finished operation, as an array of NumPy or PyTorch in host memory. It is
  /// copied only if it is on a GPU.
  [[nodiscard]] nb::object result(bool as_tensor);
  [[nodiscard]] std::vector<std::size_t> result_shape() const;
  /// Queues a copy of a result that is on a GPU into `out`, which must have `result_shape()`.
  void move_result(nb::handle out, Stream stream);
  [[nodiscard]] nb::bytes result_bytes() const;

 private:
  [[nodiscard]] Work& work();
  static void free_finished();

  std::unique_ptr<State> state_;
};

/// Logs the errors of operations whose Python object is gone. It runs at the end of the job, which
/// may be after the interpreter has ended, so it needs no GIL.
void log_errors_of_dropped();

}  // namespace distinit::python
