#include "cli/diff/input_kind.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "support/fail.hpp"
#include "support/text.hpp"
#include "trace/reader.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view state_file = "distinit_state.json";

enum class InputKind { trace, checkpoint, unknown };

bool has_checkpoint_suffix(const fs::path& file) {
  constexpr auto suffixes = std::to_array<std::string_view>(
      {".safetensors", ".pt", ".pth", ".ckpt", ".npy", ".npz", ".bin", ".pkl", ".distcp"});
  return std::ranges::count(suffixes, file.extension().string()) > 0;
}

/// The content decides before the suffix does, since traces and checkpoints may have any name.
InputKind kind_of_file(const fs::path& file) {
  using namespace std::string_view_literals;
  std::string start(16, '\0');
  std::ifstream stream(file, std::ios::binary);
  stream.read(start.data(), std::ssize(start));
  start.resize(static_cast<std::size_t>(stream.gcount()));

  // A safetensors file starts with the size of its header, in 8 bytes. The header is JSON.
  const bool is_safetensors = start.find("\0\0\0\0{"sv) == 4;
  const bool is_archive_or_pickle = start.starts_with("PK\x03\x04") || start.starts_with('\x80');
  if (is_safetensors || is_archive_or_pickle) return InputKind::checkpoint;
  if (start.starts_with("{\"")) return InputKind::trace;
  return has_checkpoint_suffix(file) ? InputKind::checkpoint : InputKind::unknown;
}

/// Refuses a folder in which a run keeps its checkpoints, unless it also has tensors of its own.
void require_single_checkpoint(const fs::path& folder) {
  std::error_code error;
  fs::path inner;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (has_checkpoint_suffix(entry.path())) return;
    if (exists(entry.path() / state_file, error)) inner = std::max(inner, entry.path());
  }
  if (inner.empty()) return;
  detail::fail_input("the folder {} holds a run's checkpoints; name one of them, such as {}",
                     detail::in_quotes(folder.string()), detail::in_quotes(inner.string()));
}

InputKind kind_of_folder(const fs::path& folder) {
  std::error_code error;
  if (exists(TraceReader::file_at(folder), error)) return InputKind::trace;
  if (exists(folder / state_file, error)) return InputKind::checkpoint;
  require_single_checkpoint(folder);
  constexpr auto options = fs::directory_options::skip_permission_denied;
  for (fs::recursive_directory_iterator entry(folder, options, error), end; !error && entry != end;
       entry.increment(error)) {
    if (has_checkpoint_suffix(entry->path())) return InputKind::checkpoint;
    // A checkpoint has tensors at its top, or in its folders of shards.
    if (entry.depth() >= 1) entry.disable_recursion_pending();
  }
  return InputKind::unknown;
}

InputKind kind_of_input(const fs::path& path) {
  std::error_code error;
  if (is_directory(path, error)) return kind_of_folder(path);
  if (is_regular_file(path, error)) return kind_of_file(path);
  // Only a trace can come through a pipe, and looking at its first bytes would consume them.
  if (exists(path, error)) return InputKind::trace;
  return has_checkpoint_suffix(path) ? InputKind::checkpoint : InputKind::unknown;
}

}  // namespace

bool are_checkpoints(const std::string& first, const std::string& second) {
  const InputKind one = kind_of_input(first);
  const InputKind other = kind_of_input(second);
  const bool has_trace = one == InputKind::trace || other == InputKind::trace;
  const bool has_checkpoint = one == InputKind::checkpoint || other == InputKind::checkpoint;
  if (has_trace && has_checkpoint) {
    const bool is_first_a_trace = one == InputKind::trace;
    detail::fail_input("{} is a trace and {} is a checkpoint; give two of the same kind",
                       detail::in_quotes(is_first_a_trace ? first : second),
                       detail::in_quotes(is_first_a_trace ? second : first));
  }
  if (std::error_code error; !has_trace && !has_checkpoint && fs::is_directory(first, error)) {
    detail::fail_input(
        "nothing to compare: the folder {} has no tensors and no trace. A run writes one if "
        "`trace` is set and it has an Audit",
        detail::in_quotes(first));
  }
  if (std::error_code error; !has_trace && !has_checkpoint && !fs::exists(first, error)) {
    detail::fail_input(
        "cannot read {}: there is no such file or folder. Give two traces or two checkpoints",
        detail::in_quotes(first));
  }
  return has_checkpoint;
}

}  // namespace distinit::cli
