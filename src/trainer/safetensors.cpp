// Reads and writes the safetensors format: the header's length, a JSON header, and the tensors'
// bytes. A file may be damaged or hostile, so every size is checked before it is used.

#include "safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <istream>
#include <nlohmann/json.hpp>
#include <utility>

#include "refuse.hpp"

namespace trainer::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "bytes are stored as they lie in memory");

using nlohmann::json;

constexpr std::uint64_t length_bytes = sizeof(std::uint64_t);
constexpr const char* metadata_key = "__metadata__";

/// In the order of `distinit::DType`.
constexpr std::array dtype_names{"BOOL", "I8",  "I16", "I32",  "I64", "U8", "U16",
                                 "U32",  "U64", "F16", "BF16", "F32", "F64"};

[[noreturn]] void refuse_header(std::string_view origin, std::string_view problem) {
  refuse("'{}' is not a valid safetensors file: {}; give one that --checkpoint wrote", origin,
         problem);
}

[[noreturn]] void refuse_truncated(std::string_view origin, std::uint64_t size,
                                   std::uint64_t needed) {
  refuse("'{}' is truncated: it has {} bytes and needs at least {}; copy it again", origin, size,
         needed);
}

/// Sizes must be below 2^62, so that they fit a signed integer and an offset can be added to one.
bool is_list_of_sizes(const json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const json& number) {
           return number.is_number_unsigned() && number.get<std::uint64_t>() >> 62 == 0;
         });
}

bool describes_tensor(const json& fields) {
  return fields.contains("dtype") && fields["dtype"].is_string() &&        //
         fields.contains("shape") && is_list_of_sizes(fields["shape"]) &&  //
         fields.contains("data_offsets") && is_list_of_sizes(fields["data_offsets"]) &&
         fields["data_offsets"].size() == 2 &&
         fields["data_offsets"][0] <= fields["data_offsets"][1];
}

bool is_metadata(const json& fields) {
  return fields.is_object() &&
         std::all_of(fields.begin(), fields.end(), std::mem_fn(&json::is_string));
}

Header parse_header(const std::string& text, std::string_view origin) {
  // Each tensor has three opening brackets. Counting them also bounds the nesting before parsing.
  if (std::ranges::count(text, '{') + std::ranges::count(text, '[') > 3 * max_tensors) {
    refuse_header(origin, fmt::format("it has more than {} tensors or levels", max_tensors));
  }
  const json document = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) refuse_header(origin, "its header is not JSON");

  Header header;
  for (const auto& [name, fields] : document.get_ref<const json::object_t&>()) {
    if (name == metadata_key && is_metadata(fields)) {
      fields.get_to(header.metadata);
    } else if (describes_tensor(fields)) {
      const auto [begin, end] = fields["data_offsets"].get<std::array<std::uint64_t, 2>>();
      header.tensors.push_back({.name = name,
                                .dtype = fields["dtype"].get<std::string>(),
                                .shape = fields["shape"].get<std::vector<std::int64_t>>(),
                                .offset = length_bytes + text.size() + begin,
                                .size = end - begin});
    } else if (name != metadata_key || !fields.is_null()) {
      refuse_header(origin, fmt::format("its entry {} is malformed", json(name).dump()));
    }
  }
  std::ranges::sort(header.tensors, {},
                    [](const Entry& entry) { return std::pair(entry.offset, entry.size); });
  return header;
}

}  // namespace

std::string encode_header(const Metadata& metadata, std::span<const distinit::TensorView> tensors) {
  json document{{metadata_key, metadata}};
  std::uint64_t offset = 0;
  for (const distinit::TensorView& tensor : tensors) {
    document[tensor.name] = {{"dtype", dtype_names.at(static_cast<std::size_t>(tensor.dtype))},
                             {"shape", tensor.shape},
                             {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
  }
  std::string text = document.dump();
  text.append((8 - text.size() % 8) % 8, ' ');  // Readers that map the file want aligned tensors.
  const auto length = std::bit_cast<std::array<char, length_bytes>>(std::uint64_t{text.size()});
  return text.insert(0, length.data(), length.size());
}

Header read_header(std::istream& file, std::string_view origin) {
  const std::streamoff end = file.seekg(0, std::ios::end).tellg();
  if (end < 0) refuse_header(origin, "it is a pipe");
  const auto size = static_cast<std::uint64_t>(end);

  std::uint64_t length = 0;
  file.seekg(0).read(reinterpret_cast<char*>(&length), length_bytes);
  if (!file) refuse_truncated(origin, size, length_bytes);
  if (size > length_bytes && file.peek() != '{') refuse_header(origin, "it has no header");
  if (length > max_header_bytes) {
    refuse_header(origin, fmt::format("its header exceeds {} MiB", max_header_bytes >> 20));
  }
  std::uint64_t filled = length_bytes + length;
  std::string text(length, ' ');
  if (!file.read(text.data(), std::ssize(text))) refuse_truncated(origin, size, filled);

  Header header = parse_header(text, origin);
  for (const Entry& entry : header.tensors) {
    if (entry.offset != filled) refuse_header(origin, "its tensors overlap or leave a gap");
    filled += entry.size;
  }
  if (size < filled) refuse_truncated(origin, size, filled);
  if (size > filled) refuse_header(origin, "it goes on after its last tensor");
  return header;
}

void read_tensor(std::istream& file, std::string_view origin, const Entry& entry,
                 std::span<std::byte> bytes) {
  if (entry.size != bytes.size()) {
    refuse_header(origin, fmt::format("'{}' has {} bytes where its shape needs {}", entry.name,
                                      entry.size, bytes.size()));
  }
  file.seekg(static_cast<std::streamoff>(entry.offset));
  if (!file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
    refuse("cannot read '{}' to its end; check the disk", origin);
  }
}

}  // namespace trainer::safetensors
