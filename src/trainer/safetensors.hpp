#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/tensor_view.hpp>
#include <iosfwd>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// A safetensors file is the length of its header (8 bytes, little-endian), that header (JSON), and
// the tensors' bytes end to end.

namespace trainer::safetensors {

inline constexpr std::uint64_t max_header_bytes = 16 << 20;
inline constexpr std::int64_t max_tensors = 100'000;

using Metadata = std::map<std::string, std::string>;

struct Entry {
  std::string name;
  /// Such as "F32".
  std::string dtype;
  std::vector<std::int64_t> shape;
  /// In bytes, from the start of the file.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct Header {
  Metadata metadata;
  /// In the order of their bytes.
  std::vector<Entry> tensors;
};

/// Returns the start of a file, up to where the bytes of `tensors` begin.
[[nodiscard]] std::string encode_header(const Metadata& metadata,
                                        std::span<const distinit::TensorView> tensors);

/// Throws unless the header is valid and its tensors exactly fill the file. `origin` is the file's
/// name.
[[nodiscard]] Header read_header(std::istream& file, std::string_view origin);

/// Reads one tensor. Throws unless `bytes` has the entry's size and the file can fill it.
void read_tensor(std::istream& file, std::string_view origin, const Entry& entry,
                 std::span<std::byte> bytes);

}  // namespace trainer::safetensors
