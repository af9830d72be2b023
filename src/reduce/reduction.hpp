#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/sum.hpp>
#include <span>
#include <string_view>

#include "collective/combine.hpp"
#include "reduce/arithmetic.hpp"

namespace distinit::detail {

/// Such as "max". Empty for a value that is not a valid `Op`.
[[nodiscard]] std::string_view name_of(Op op);

/// The arithmetic of one operation on one element type, for collectives that see only bytes. 16-bit
/// floats are converted to float32 first, and all other types are reduced as they are. The type in
/// which values are reduced is called "wide".
class Reduction {
 public:
  Reduction(DType dtype, Op op);

  /// The bytes of one of the caller's elements, and of a wide one.
  [[nodiscard]] std::size_t element_bytes() const { return element_bytes_; }
  [[nodiscard]] std::size_t wide_bytes() const { return widens() ? sizeof(float) : element_bytes_; }
  [[nodiscard]] bool widens() const { return wide_type_of(dtype_) != dtype_; }

  /// The function that combines two buffers of wide values.
  [[nodiscard]] Combine combine() const { return combine_; }

  /// Runs the stack program `merges` (see `Addition`) over `inputs`, in one pass over memory. The
  /// result goes to `result`, and to `copy` unless that is null. Both may be among the inputs. A
  /// NaN in the result is canonical.
  void reduce(std::span<const std::byte* const> inputs, std::span<const std::uint8_t> merges,
              std::byte* result, std::size_t count, std::byte* copy = nullptr) const;

  /// Converts 16-bit floats to float32. Call it only if `widens()`.
  void widen(const std::byte* values, std::byte* wide, std::size_t count) const;
  /// Rounds wide values to the caller's type, or copies them if the two types are the same.
  void narrow(const std::byte* wide, std::byte* values, std::size_t count) const;

 private:
  DType dtype_;
  std::size_t element_bytes_;
  bool is_float_sum_;
  Combine combine_;
};

}  // namespace distinit::detail
