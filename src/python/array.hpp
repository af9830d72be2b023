#pragma once

#include <nanobind/ndarray.h>

#include <cstddef>
#include <distinit/tensor_view.hpp>
#include <span>
#include <string>
#include <string_view>

#include "python/bindings.hpp"

namespace distinit::python {

enum class Access { read, write };
enum class Memory { host, cuda };

/// The elements of a Python object, taken through DLPack or the buffer protocol and never copied.
/// Make and destroy it with the GIL held; the rest needs no GIL.
class Array {
 public:
  /// Throws unless the elements are dense, aligned, in row-major order and in `memory`. `role`
  /// names the argument in messages, and must outlive this object.
  Array(nb::handle object, std::string_view role, Access access, Memory memory = Memory::host);
  Array(Array&&) noexcept = default;
  ~Array();

  [[nodiscard]] void* data() const { return const_cast<void*>(array_.data()); }
  [[nodiscard]] std::size_t size() const { return array_.size(); }
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data()), array_.nbytes()};
  }

  /// Throws if `DType` lacks the type.
  [[nodiscard]] DType dtype() const;
  void require(DType wanted) const;

  template <Element T>
  [[nodiscard]] std::span<T> elements() const {
    require(dtype_of<T>());
    return {static_cast<T*>(data()), size()};
  }

  /// A type that `DType` lacks is seen as bytes, along one more dimension.
  [[nodiscard]] TensorView view(std::string name) const;

 private:
  nb::ndarray<nb::ro> array_;
  std::string_view role_;
};

}  // namespace distinit::python
