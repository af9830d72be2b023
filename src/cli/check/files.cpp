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

}  // namespace

std::vector<fs::path> RunFiles::traces() const {
  std::vector<fs::path> traces;
  for (int number = 1;; ++number) {
    const fs::path numbered = fmt::format("{}.{}", trace().string(), number);
    if (!exists(numbered)) break;
    if (std::ranges::count(stale_traces, numbered) == 0) traces.push_back(numbered);
  }
  if (exists(trace())) traces.push_back(trace());
  return traces;
}

fs::path RunFiles::output(std::size_t index) const {
  return folder / (index == 0 ? "output" : fmt::format("output-{}", index + 1));
}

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

RunFiles Workspace::prepare(std::string_view name, std::size_t outputs) const {
  RunFiles files{path_ / name};
  make_folder(files.folder);
  std::vector earlier{files.trace(), files.log(), files.tracer_folder()};
  for (std::size_t index = 0; index < outputs || exists(files.output(index)); ++index)
    earlier.push_back(files.output(index));
  for (const fs::path& file : earlier) {
    if (!exists(symlink_status(file))) continue;
    // The workspace is locked, so no other check takes the free name meanwhile.
    std::error_code error;
    fs::rename(file, detail::free_numbered_name(file), error);
    if (error) {
      detail::fail_input("--keep: cannot rename the earlier {}: {}. Name another folder",
                         in_quotes(file.string()), error.message());
    }
  }
  for (const fs::path& file : fs::directory_iterator(files.folder)) {
    if (file.stem() == detail::trace_file_name) files.stale_traces.push_back(file);
  }
  return files;
}

void write_helper_file(const fs::path& path, std::string_view text) {
  make_folder(path.parent_path());
  if (const std::error_code error = detail::write_file(path, text))
    detail::fail(ErrorKind::system, "cannot write {}: {}", in_quotes(path.string()),
                 error.message());
}

std::string end_of_file(const fs::path& path, std::size_t bytes) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const auto size = static_cast<std::streamoff>(file.tellg());
  file.seekg(std::max<std::streamoff>(0, size - static_cast<std::streamoff>(bytes)));
  std::string buffer(bytes, '\0');
  file.read(buffer.data(), static_cast<std::streamsize>(bytes));
  buffer.resize(static_cast<std::size_t>(file.gcount()));
  return buffer;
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
