#include "cli/check/output_comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

constexpr auto tensor_file_suffixes =
    std::to_array<std::string_view>({".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy"});

std::string_view next_piece(std::ifstream& file, std::string& buffer) {
  file.read(buffer.data(), static_cast<std::streamsize>(buffer.size()));
  return {buffer.data(), static_cast<std::size_t>(file.gcount())};
}

OutputComparison compare_bytes(const fs::path& expected, const fs::path& found) {
  OutputComparison result{
      .path = {}, .expected_bytes = file_size(expected), .found_bytes = file_size(found)};
  std::ifstream first(expected, std::ios::binary);
  std::ifstream second(found, std::ios::binary);
  std::string first_buffer(std::size_t{1} << 16U, '\0');
  std::string second_buffer = first_buffer;
  for (std::uint64_t offset = 0; offset < std::max(result.expected_bytes, result.found_bytes);) {
    const std::string_view a = next_piece(first, first_buffer);
    const std::string_view b = next_piece(second, second_buffer);
    if (first.bad() || second.bad() || (a.empty() && b.empty())) {
      detail::fail(ErrorKind::system, "cannot read {} or {}", in_quotes(expected.string()),
                   in_quotes(found.string()));
    }
    const auto alike = a == b ? a : std::string_view(a.begin(), std::ranges::mismatch(a, b).in1);
    result.line += std::ranges::count(alike, '\n');
    offset += alike.size();
    if (alike.size() < std::max(a.size(), b.size())) {
      result.first_differing_byte = offset;
      break;
    }
  }
  return result;
}

bool holds_tensors(const fs::path& name, const fs::path& file) {
  const std::string suffix = detail::lower_case(name.extension().string());
  if (suffix != ".bin") return std::ranges::count(tensor_file_suffixes, suffix) > 0;
  // Transformers gives this suffix to PyTorch's zip archives, and other programs to anything.
  constexpr std::string_view zip_magic = "PK\3\4";
  std::ifstream stream(file, std::ios::binary);
  std::string start(zip_magic.size(), '\0');
  return next_piece(stream, start) == zip_magic;
}

/// Two entries are compared further only if this is the same for both.
std::string kind_of_entry(const fs::path& path) {
  const fs::file_status status = symlink_status(path);
  if (is_symlink(status)) return "a link to " + in_quotes(read_symlink(path).string());
  if (is_directory(status)) return "a folder";
  if (is_regular_file(status)) return "a file";
  if (!exists(status)) return "missing";
  detail::fail_input("cannot compare {}, which is neither a file nor a folder",
                     in_quotes(path.string()));
}

}  // namespace

std::vector<OutputComparison> compare_outputs(const fs::path& name, const fs::path& expected,
                                              const fs::path& found, const Tracer& tracer) {
  const std::string expected_kind = kind_of_entry(expected);
  const std::string found_kind = kind_of_entry(found);
  if (expected_kind != found_kind) {
    return {{.path = name,
             .other_kind =
                 fmt::format("is {}, but was {} in the first run", found_kind, expected_kind)}};
  }
  if (is_symlink(found)) return {{.path = name}};
  if (is_regular_file(found)) {
    OutputComparison result = compare_bytes(expected, found);
    result.path = name;
    if (result.first_differing_byte && holds_tensors(name, found))
      result.tensors = tracer.compare_tensors(expected, found);
    return {result};
  }
  std::set<fs::path> entries;
  for (const fs::path& folder : {expected, found}) {
    for (const fs::path& entry : fs::directory_iterator(folder)) entries.insert(entry.filename());
  }
  std::vector<OutputComparison> results;
  for (const fs::path& entry : entries) {
    std::ranges::move(compare_outputs(name / entry, expected / entry, found / entry, tracer),
                      std::back_inserter(results));
  }
  return results;
}

}  // namespace distinit::cli
