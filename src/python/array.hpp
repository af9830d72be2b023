#pragma once

#include <nanobind/ndarray.h>

#include <bit>
#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/detail/core.hpp>
#include <distinit/tensor_view.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "python/bindings.hpp"

namespace distinit::python {

enum class Access { read, write };
enum class Memory { host, cuda };

/// The address of a cudaStream_t, for arrays on a GPU.
using Stream = std::optional<std::uintptr_t>;

[[nodiscard]] inline void* handle_of(Stream stream) {
  return std::bit_cast<void*>(stream.value_or(0));
}

/// In an operation on GPUs, a rank without one takes part with host memory.
[[nodiscard]] inline Memory memory_of(const Group& group, bool on_gpus) {
  return on_gpus && !Context(group.job()).gpus().empty() ? Memory::cuda : Memory::host;
}

/// Names an argument in error messages, such as "the tensor 'weight'". It does not own its two
/// strings, and they are joined only when there is an error.
struct Role {
  // NOLINTNEXTLINE(google-explicit-constructor): most callers have only a literal.
  constexpr Role(const char* text, std::string_view own_name = {}) : noun(text), name(own_name) {}

  const char* noun;
  std::string_view name;
};

/// A view of the elements of a Python array or tensor, taken through DLPack or the buffer protocol.
/// It keeps that object alive, and never copies the elements. Construct and destroy it with the GIL
/// held. The other functions need no GIL.
class Array {
 public:
  /// Throws unless the elements are dense, aligned, in row-major order and in `memory`.
  Array(nb::handle object, Role role, Access access, Memory memory = Memory::host);
  Array(Array&&) noexcept = default;
  ~Array();

  [[nodiscard]] void* data() const { return const_cast<void*>(array_.data()); }
  [[nodiscard]] std::size_t size() const { return array_.size(); }
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data()), array_.nbytes()};
  }

  [[nodiscard]] std::vector<std::size_t> shape() const {
    return {array_.shape_ptr(), array_.shape_ptr() + array_.ndim()};
  }
  [[nodiscard]] nb::dlpack::dtype dlpack_dtype() const { return array_.dtype(); }

  /// The elements as the library's operations take them. A type that `DType` lacks travels as
  /// bytes.
  [[nodiscard]] detail::Values values() const;

  /// The name of the element type if `DType` lacks it, such as "complex64". Otherwise it is empty.
  [[nodiscard]] std::string foreign_type() const;

  /// Throws if `DType` lacks the type.
  [[nodiscard]] DType dtype() const;
  void require(DType wanted) const;

  template <Element T>
  [[nodiscard]] std::span<T> elements() const {
    require(dtype_of<T>());
    return {static_cast<T*>(data()), size()};
  }

  /// The array as a `TensorView`. A type that `DType` lacks becomes bytes, with one more dimension.
  [[nodiscard]] TensorView view(std::string name) const;

 private:
  nb::ndarray<nb::ro> array_;
  Role role_;
};

/// The type with this name. Throws unless it is a float of 16, 32 or 64 bits.
[[nodiscard]] DType summable_named(const std::string& name);
[[nodiscard]] nb::dlpack::dtype dlpack_float(DType dtype);

/// The memory of an array, which keeps the array alive. Call it with the GIL held. The result may
/// be dropped without the GIL.
[[nodiscard]] inline std::shared_ptr<void> memory_of_array(nb::handle object) {
  const auto array = std::make_shared<nb::ndarray<>>(nb::cast<nb::ndarray<>>(object));
  return {array, array->data()};
}

/// Wraps `memory` as a NumPy array or a PyTorch tensor, which keeps it alive and does not copy it.
[[nodiscard]] nb::object array_over(const std::shared_ptr<void>& memory,
                                    std::span<const std::size_t> shape, nb::dlpack::dtype dtype,
                                    bool as_tensor);

}  // namespace distinit::python
