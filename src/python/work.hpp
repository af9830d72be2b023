#pragma once

#include <cstddef>
#include <distinit/detail/device.hpp>
#include <distinit/work.hpp>
#include <memory>
#include <vector>

#include "python/array.hpp"

namespace distinit::python {

/// A `Work` and the memory that it uses. Call it, and destroy it, with the GIL held.
///
/// Destroying it never blocks. An unfinished one moves to a registry, from which a later call
/// removes it once it has finished.
class PendingWork {
 public:
  struct State;

  PendingWork();
  PendingWork(PendingWork&&) noexcept;
  ~PendingWork();

  /// Keeps `array` alive for the operation.
  const Array& keep(Array array);

  /// Memory of this many zeros, which lasts as long as the operation.
  [[nodiscard]] std::byte* zeros(std::size_t bytes);

  /// Storage for a result of rows of `row_shape`, each of which arrives as `row_bytes`. It is
  /// `offered`, if that has the result's size.
  [[nodiscard]] detail::Result expect_rows(nb::dlpack::dtype dtype,
                                           std::vector<std::size_t> row_shape,
                                           std::size_t row_bytes,
                                           std::span<std::byte> offered = {});

  /// Where that result goes instead, in an operation on GPUs.
  [[nodiscard]] detail::Destination device_result();

  /// Calls `operation` without the GIL, and takes the `Work` that it returns.
  void start(const auto& operation) {
    {
      const GilReleased released;
      work() = operation();
    }
    free_finished();
  }

  [[nodiscard]] bool test();
  void wait();

  /// Once it has finished, the result as an array of NumPy or PyTorch. Only one on a GPU is copied.
  [[nodiscard]] nb::object result(bool as_tensor);
  [[nodiscard]] std::vector<std::size_t> result_shape() const;
  /// Queues the copy of a result on a GPU into `out`, which has that shape.
  void move_result(nb::handle out, Stream stream);
  [[nodiscard]] nb::bytes result_bytes() const;

 private:
  [[nodiscard]] Work& work();
  static void free_finished();

  std::unique_ptr<State> state_;
};

/// For the end of the job, which may come after that of the interpreter. Needs no GIL.
void log_errors_of_dropped();

}  // namespace distinit::python
