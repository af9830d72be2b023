#include "cli/check/files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <distinit/log.hpp>
#include <fstream>
#include <span>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

fs::path new_folder(bool for_other_hosts) {
  std::error_code error;
  fs::path parent = for_other_hosts ? fs::current_path() : fs::temp_directory_path(error);
  // Simulated hosts have a /run and a /dev/shm of their own.
  const bool is_hidden =
      parent.string().starts_with("/run/") || parent.string().starts_with("/dev/");
  if (error || (is_hidden && !for_other_hosts)) parent = "/tmp";
  std::string name = absolute(parent) / "distinit-check-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    detail::fail_input("cannot make a folder for the traces in {}: {}. Name one with --keep",
                       in_quotes(parent.string()), detail::system_message(errno));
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

/// Follows a link even to a file that is not there yet.
fs::path behind_links(fs::path path) {
  constexpr int most_links = 40;
  for (int links = 0; links < most_links && is_symlink(path); ++links)
    path = path.parent_path() / read_symlink(path);
  return weakly_canonical(path);
}

void move_file(const fs::path& from, const fs::path& to) {
  std::error_code other_file_system;
  fs::rename(from, to, other_file_system);
  if (!other_file_system) return;
  copy_file(from, to, fs::copy_options::overwrite_existing);
  fs::remove(from);
}

std::string_view next_piece(std::ifstream& file, std::string& buffer) {
  file.read(buffer.data(), static_cast<std::streamsize>(buffer.size()));
  return {buffer.data(), static_cast<std::size_t>(file.gcount())};
}

}  // namespace

Workspace::Workspace(const std::optional<std::string>& keep, bool for_other_hosts)
    : path_(keep ? fs::current_path() / *keep : new_folder(for_other_hosts)), is_kept_(keep) {
  make_folder(path_);
}

Workspace::~Workspace() {
  std::error_code ignored;
  if (!is_kept_) remove_all(path_, ignored);
}

RunFiles Workspace::prepare(std::string_view name) const {
  RunFiles files{path_ / name};
  make_folder(files.folder);
  for (const fs::path& file : {files.trace(), files.log(), files.output()}) fs::remove(file);
  return files;
}

OutputFile::OutputFile(const std::string& path)
    : named_(fs::current_path() / path),
      link_target_(is_symlink(named_) ? read_symlink(named_) : fs::path()),
      path_(behind_links(named_)),
      saved_(path_.string() + ".before-check") {
  if (exists(saved_)) {
    detail::fail_input(
        "--output: another check, which runs or was killed, has moved {} to {}. Move it back or "
        "remove it",
        in_quotes(path), in_quotes(saved_.string()));
  }
  if (!exists(path_)) return;
  if (!is_regular_file(path_)) {
    detail::fail_input("--output: {} is no regular file; name a file that the program writes",
                       in_quotes(path));
  }
  fs::rename(path_, saved_);
}

OutputFile::~OutputFile() {
  std::error_code error;
  if (has_lost_link() && fs::remove(named_, error)) create_symlink(link_target_, named_, error);
  if (is_regular_file(path_, error)) fs::remove(path_, error);
  if (!exists(saved_, error)) return;
  fs::rename(saved_, path_, error);
  if (error) log(LogLevel::warn, "the earlier output file is still at " + saved_.string());
}

bool OutputFile::take(const fs::path& destination) const {
  if (has_lost_link()) {
    move_file(named_, path_);
    create_symlink(link_target_, named_);
  }
  if (is_directory(path_)) {
    detail::fail_input("--output: the program made the folder {}; name a file in it",
                       in_quotes(path_.string()));
  }
  if (!is_regular_file(path_)) return false;
  move_file(path_, destination);
  return file_size(destination) > 0;
}

bool OutputFile::has_lost_link() const noexcept {
  std::error_code ignored;
  return !link_target_.empty() && is_regular_file(symlink_status(named_, ignored));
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

std::string telling_lines(std::string log) {
  constexpr std::size_t most_lines = 15;
  constexpr std::size_t longest_line = 400;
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
      lines.push_back(line.substr(0, longest_line));
  }
  return fmt::format("{}",
                     fmt::join(std::span(lines).last(std::min(lines.size(), most_lines)), "\n"));
}

}  // namespace distinit::cli
