#include <array>
#include <distinit/dtype.hpp>

namespace distinit {
namespace {

struct DTypeTraits {
  std::string_view name;
  std::size_t size;
};

/// In the order of the enumerators of `DType`.
constexpr auto dtype_traits = std::to_array<DTypeTraits>({
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
});

}  // namespace

std::string_view name_of(DType dtype) noexcept {
  return dtype_traits[static_cast<std::size_t>(dtype)].name;
}

std::size_t size_of(DType dtype) noexcept {
  return dtype_traits[static_cast<std::size_t>(dtype)].size;
}

}  // namespace distinit
