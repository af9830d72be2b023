#include "python/array.hpp"

#include <bit>
#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "reduce/summable.hpp"
#include "support/buffer.hpp"
#include "support/fail.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

template <>
struct fmt::formatter<distinit::python::Role> : fmt::formatter<std::string_view> {
  auto format(const distinit::python::Role& role, fmt::format_context& context) const {
    std::string text = role.noun;
    if (!role.name.empty()) text += ' ' + distinit::detail::in_quotes(role.name);
    return fmt::formatter<std::string_view>::format(text, context);
  }
};

namespace distinit::python {
namespace {

using detail::fail_input;
using AnyArray = nb::ndarray<nb::ro>;

std::optional<DType> dtype_in(const AnyArray& array) {
  using Code = nb::dlpack::dtype_code;
  const auto [code, bits, lanes] = array.dtype();
  if (lanes != 1 || bits < 8 || bits > 64 || !std::has_single_bit(bits)) return std::nullopt;
  // In `DType`, the integer types of one signedness follow each other: 8, 16, 32 and 64 bits.
  const auto widened = [doublings = std::countr_zero(bits) - 3](DType narrowest) {
    return static_cast<DType>(static_cast<int>(narrowest) + doublings);
  };
  switch (static_cast<Code>(code)) {
    case Code::Bool:
      return bits == 8 ? std::optional(DType::boolean) : std::nullopt;
    case Code::Int:
      return widened(DType::int8);
    case Code::UInt:
      return widened(DType::uint8);
    case Code::Bfloat:
      return bits == 16 ? std::optional(DType::bfloat16) : std::nullopt;
    case Code::Float:
      if (bits == 8) return std::nullopt;
      if (bits == 16) return DType::float16;
      return bits == 32 ? DType::float32 : DType::float64;
    default:
      return std::nullopt;
  }
}

bool is_row_major(const AnyArray& array) {
  std::int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return array.size() == 0;
    stride *= static_cast<std::int64_t>(array.shape(axis));
  }
  return true;
}

void check_memory(const AnyArray& array, Role role, Memory memory) {
  namespace device = nb::device;
  const int type = array.device_type();
  const bool is_host = type == device::cpu::value || type == device::cuda_host::value;
  const bool is_cuda = type == device::cuda::value || type == device::cuda_managed::value;
  if (memory == Memory::host && !is_host) {
    fail_input("{} is not in host memory; move it to the CPU, or sum it with device=\"cuda\"",
               role);
  }
  if (memory == Memory::cuda && !is_cuda) {
    fail_input("{} is not on this rank's GPU; move it there, or sum it with device=\"cpu\"", role);
  }
}

}  // namespace

Array::Array(nb::handle object, Role role, Access access, Memory memory) : role_(role) {
  nb::ndarray<> writable;
  if (access == Access::write && nb::try_cast(object, writable, /*convert=*/false)) {
    array_ = AnyArray(writable);
  } else if (!nb::try_cast(object, array_, /*convert=*/false) || !array_.is_valid()) {
    fail_input(
        "{} cannot be this {}; use an array or tensor of numbers in native byte order, such as "
        "np.array([x])",
        role, nb::inst_name(object).c_str());
  } else if (access == Access::write) {
    fail_input("{} is read-only; pass an array that can be written, such as np.array(x)", role);
  }

  if (size() > 0 && data() == nullptr) {
    fail_input("{} has {} elements but no memory; pass a plain array with its values", role,
               size());
  }
  check_memory(array_, role, memory);
  if (!is_row_major(array_)) {
    fail_input("{} is not contiguous in row-major order; pass a contiguous array", role);
  }
  const auto address = std::bit_cast<std::uintptr_t>(data());
  if (size() > 0 && dtype_in(array_) && address % array_.itemsize() != 0) {
    fail_input("{} is not aligned to the size of its elements; pass a copy", role);
  }
}

Array::~Array() {
  // After a fault, MPI may still write to the array of the failing call, so it is kept for ever.
  if (std::uncaught_exceptions() > 0 && detail::buffers_are_kept())
    detail::immortal<std::vector<AnyArray>>().push_back(std::move(array_));
}

detail::Values Array::values() const {
  const std::optional<DType> dtype = dtype_in(array_);
  if (dtype) return {data(), size(), *dtype};
  return {data(), array_.nbytes(), DType::uint8};
}

std::string Array::foreign_type() const {
  if (dtype_in(array_)) return "";
  const auto [code, bits, lanes] = array_.dtype();
  const bool is_complex = code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex);
  return is_complex ? fmt::format("complex{}", bits)
                    : fmt::format("DLPack type {} of {} bits", code, bits * lanes);
}

DType Array::dtype() const {
  const std::optional<DType> dtype = dtype_in(array_);
  if (!dtype) {
    fail_input("{} has a type that distinit lacks; use integers, or floats of 16, 32 or 64 bits",
               role_);
  }
  return *dtype;
}

void Array::require(DType wanted) const {
  if (dtype() == wanted) return;
  fail_input("{} is {}; convert it to {}", role_, name_of(dtype()), name_of(wanted));
}

TensorView Array::view(std::string name) const {
  const std::optional<DType> dtype = dtype_in(array_);
  TensorView view{.name = std::move(name), .dtype = dtype.value_or(DType::uint8), .data = bytes()};
  view.shape.assign(array_.shape_ptr(), array_.shape_ptr() + array_.ndim());
  if (!dtype) view.shape.push_back(static_cast<std::int64_t>(array_.itemsize()));
  return view;
}

DType summable_named(const std::string& name) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    if (name_of(dtype) == name) return dtype;
  }
  detail::refuse_to_sum(detail::in_quotes(name));
}

nb::dlpack::dtype dlpack_float(DType dtype) {
  const auto code =
      dtype == DType::bfloat16 ? nb::dlpack::dtype_code::Bfloat : nb::dlpack::dtype_code::Float;
  return {.code = static_cast<std::uint8_t>(code),
          .bits = static_cast<std::uint8_t>(8 * size_of(dtype)),
          .lanes = 1};
}

nb::object array_over(const std::shared_ptr<void>& memory, std::span<const std::size_t> shape,
                      nb::dlpack::dtype dtype, bool as_tensor) {
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(memory),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const auto array_of = [&]<class Framework>(Framework /*tag*/) {
    return nb::cast(nb::ndarray<Framework>(memory.get(), shape.size(), shape.data(), owner, nullptr,
                                           dtype, nb::device::cpu::value));
  };
  return as_tensor ? array_of(nb::pytorch()) : array_of(nb::numpy());
}

}  // namespace distinit::python
