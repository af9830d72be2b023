#include "cli/check/files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <span>

#include "support/entropy.hpp"
#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

constexpr std::string_view lock_name = ".distinit-check.lock";

fs::path new_folder(bool for_other_hosts) {
  const fs::path parent = for_other_hosts ? fs::current_path() : temporary_folder();
  std::string name = parent / "distinit-check-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    detail::fail_input("cannot make a folder for the traces in {}: {}. {}",
                       in_quotes(parent.string()), detail::system_message(errno),
                       for_other_hosts ? "Name one with --keep" : "Set TMPDIR to a writable one");
  }
  return name;
}

void make_folder(const fs::path& path) {
  std::error_code error;
  create_directories(path, error);
  if (error) {
    detail::fail_input("cannot make the folder {}: {}", in_quotes(path.string()), error.message());
  }
}

std::string_view next_piece(std::ifstream& file, std::string& buffer) {
  file.read(buffer.data(), static_cast<std::streamsize>(buffer.size()));
  return {buffer.data(), static_cast<std::size_t>(file.gcount())};
}

}  // namespace

fs::path temporary_folder() {
  std::error_code error;
  const std::string folder = fs::temp_directory_path(error);
  // Simulated hosts have a /run and a /dev/shm of their own.
  const bool is_hidden = folder.starts_with("/run/") || folder.starts_with("/dev/");
  return error || is_hidden ? "/tmp" : fs::absolute(folder);
}

Workspace::Workspace(const std::optional<std::string>& keep, bool for_other_hosts)
    : path_(keep ? fs::current_path() / *keep : new_folder(for_other_hosts)), is_kept_(keep) {
  make_folder(path_);
  if (!is_kept_) return;
  lock_ = detail::create_locked(path_ / lock_name, /*waits=*/false);
  if (lock_ >= 0) return;
  detail::fail_input("--keep: cannot use the folder {}: {}. Name another one", in_quotes(*keep),
                     errno == EAGAIN ? "another check is using it" : detail::system_message(errno));
}

Workspace::Workspace(const fs::path& parent)
    : path_(parent / fmt::format("helpers-{:016x}", detail::random_bits())), is_kept_(false) {
  make_folder(path_);
}

Workspace::~Workspace() {
  std::error_code ignored;
  remove_all(is_kept_ ? path_ / lock_name : path_, ignored);
  if (lock_ >= 0) close(lock_);
}

RunFiles Workspace::prepare(std::string_view name) const {
  RunFiles files{path_ / name};
  make_folder(files.folder);
  for (const fs::path& file : {files.trace(), files.log(), files.output(), files.steps()}) {
    if (const std::error_code error = detail::set_aside(file)) {
      detail::fail_input("--keep: cannot rename the earlier {}: {}. Name another folder",
                         in_quotes(file.string()), error.message());
    }
  }
  files.replaced_trace = detail::free_numbered_name(files.trace());
  return files;
}

OutputComparison compare_files(const fs::path& expected, const fs::path& found) {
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

std::string end_of_file(const fs::path& path, std::size_t bytes) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const auto size = static_cast<std::streamoff>(file.tellg());
  file.seekg(std::max<std::streamoff>(0, size - static_cast<std::streamoff>(bytes)));
  std::string buffer(bytes, '\0');
  return std::string(next_piece(file, buffer));
}

std::string log_tail_of(const RunFiles& files) {
  constexpr std::size_t bytes_read = 16384;
  return log_tail_of(end_of_file(files.log(), bytes_read));
}

std::string log_tail_of(std::string log) {
  constexpr std::size_t max_lines = 15;
  constexpr std::size_t max_line_bytes = 400;
  const std::string rule = std::string(74, '-') + "\n";
  std::erase(log, '\0');
  for (const char* phrase :
       {"Primary job  terminated normally", "detected that one or more processes exited"}) {
    const std::size_t at = log.find(phrase);
    const std::size_t begin = log.rfind(rule, at);
    const std::size_t end = log.find(rule, at);
    if (begin != std::string::npos && end != std::string::npos)
      log.erase(begin, end + rule.size() - begin);
  }
  std::ranges::replace(log, '\r', '\n');
  std::vector<std::string_view> lines;
  for (const std::string_view line : detail::split(log, '\n')) {
    if (line.find_first_not_of("- \t") != std::string_view::npos)
      lines.push_back(line.substr(0, max_line_bytes));
  }
  return fmt::format("{}",
                     fmt::join(std::span(lines).last(std::min(lines.size(), max_lines)), "\n"));
}

}  // namespace distinit::cli
