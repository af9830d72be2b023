#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cli/report/report.hpp"

namespace distinit::cli {

/// What one run leaves behind.
struct RunFiles {
  std::filesystem::path folder;
  /// Where the trace goes if the run starts a second job.
  std::filesystem::path replaced_trace{};

  [[nodiscard]] std::filesystem::path trace() const { return folder / detail::trace_file_name; }
  [[nodiscard]] std::filesystem::path log() const { return folder / "log.txt"; }
  [[nodiscard]] std::filesystem::path output() const { return folder / "output"; }
  /// The folder that the tracer writes to.
  [[nodiscard]] std::filesystem::path steps() const { return folder / "steps"; }
};

/// The folder for the runs' files: the one to keep, else a new one that is removed with this.
class Workspace {
 public:
  /// With `for_other_hosts` a new one is in the current folder, which they are likelier to share.
  /// Throws if another check is using `keep`.
  Workspace(const std::optional<std::string>& keep, bool for_other_hosts);
  /// A new one within `parent`.
  explicit Workspace(const std::filesystem::path& parent);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Makes a run's folder. An earlier check's files are renamed, so that they are not mistaken for
  /// this one's.
  [[nodiscard]] RunFiles prepare(std::string_view name) const;

 private:
  std::filesystem::path path_;
  bool is_kept_;
  int lock_ = -1;
};

/// $TMPDIR, unless simulated hosts would not see it.
[[nodiscard]] std::filesystem::path temporary_folder();

[[nodiscard]] OutputComparison compare_files(const std::filesystem::path& expected,
                                             const std::filesystem::path& found);

/// At most the last `bytes` of a file; nothing if it cannot be read.
[[nodiscard]] std::string end_of_file(const std::filesystem::path& path, std::size_t bytes);

/// The last lines of a run's output, without the launcher's boilerplate that would crowd them out.
[[nodiscard]] std::string log_tail_of(std::string log);
[[nodiscard]] std::string log_tail_of(const RunFiles& files);

}  // namespace distinit::cli
