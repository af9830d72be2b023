#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <distinit/sum.hpp>
#include <span>
#include <string_view>

#include "collective/combine.hpp"

namespace distinit::detail {

/// Such as "max". Empty for a value that is no `Op`.
[[nodiscard]] std::string_view name_of(Op op);

/// One operation on one type, as the type-erased collectives run it. 16-bit floats are reduced as
/// float32, and the rest as they are. "Wide" is that type.
class Reduction {
 public:
  Reduction(DType dtype, Op op);

  /// The bytes of one of the caller's elements, and of a wide one.
  [[nodiscard]] std::size_t element_bytes() const { return element_bytes_; }
  [[nodiscard]] std::size_t wide_bytes() const { return widens() ? sizeof(float) : element_bytes_; }
  [[nodiscard]] bool widens() const {
    return dtype_ == DType::float16 || dtype_ == DType::bfloat16;
  }

  /// For two buffers of wide values.
  [[nodiscard]] Combine combine() const { return combine_; }

  /// Runs the stack program `merges` (see `Addition`) over `inputs`, in one pass over memory. The
  /// result goes to `result`, and to `copy` unless that is null. Each may be one of the inputs. NaN
  /// comes out canonical.
  void reduce(std::span<const std::byte* const> inputs, std::span<const std::uint8_t> merges,
              std::byte* result, std::size_t count, std::byte* copy = nullptr) const;

  /// For a type that `widens`.
  void widen(const std::byte* values, std::byte* wide, std::size_t count) const;
  /// For any other it is a copy.
  void narrow(const std::byte* wide, std::byte* values, std::size_t count) const;

 private:
  DType dtype_;
  std::size_t element_bytes_;
  bool is_float_sum_;
  Combine combine_;
};

}  // namespace distinit::detail
