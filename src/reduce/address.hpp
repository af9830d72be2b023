#pragma once

#include <cstdint>
#include <distinit/detail/host_device.hpp>

namespace distinit::detail {

/// An address in host or device memory. It is an integer, so that the host cannot dereference
/// device memory by accident.
using Address = std::uintptr_t;

[[nodiscard]] inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

template <class T>
DISTINIT_HOST_DEVICE inline T* pointer_to(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace distinit::detail
