#include "cli/report_targets.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "cli/output.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write_report(const std::string& path, int error) {
  detail::fail_input("cannot write the report {}: {}", detail::in_quotes(path),
                     detail::system_message(error));
}

void check_writable(const std::string& path) {
  std::error_code error;
  if (path.empty() || fs::is_directory(path, error)) {
    fail_to_write_report(path, path.empty() ? ENOENT : EISDIR);
  }
  const fs::path folder = fs::absolute(path).parent_path();
  fs::create_directories(folder, error);
  if (error) fail_to_write_report(path, error.value());
  if (access(fs::exists(path, error) ? path.c_str() : folder.c_str(), W_OK) != 0) {
    fail_to_write_report(path, errno);
  }
}

bool is_one_file(const fs::path& first, const fs::path& second) {
  std::error_code error;
  const fs::path resolved = weakly_canonical(absolute(first), error);
  return (!error && resolved == weakly_canonical(absolute(second), error)) ||
         equivalent(first, second, error);
}

void write_report(const std::string& path, const std::string& text) {
  // The checked program may have removed the folder.
  check_writable(path);
  if (const std::error_code error = detail::write_file(path, text))
    fail_to_write_report(path, error.value());
}

bool stdout_takes_colour() {
  const detail::Environment environment = detail::read_environment();
  return isatty(STDOUT_FILENO) != 0 && !detail::variable(environment, "NO_COLOR") &&
         detail::variable(environment, "TERM") != "dumb";
}

}  // namespace

std::vector<Argument> ReportTargets::arguments() {
  return {{"--json", &json_, "Print the report as JSON"},
          {"--junit", &junit_, "Also write the report as JUnit XML, for CI", "FILE"},
          {"--html", &html_, "Also write the report as a web page, with a map of steps and tensors",
           "FILE"}};
}

void ReportTargets::check(std::span<const fs::path> inputs) const {
  std::vector<fs::path> taken(inputs.begin(), inputs.end());
  for (const auto& target : {junit_, html_}) {
    if (!target) continue;
    check_writable(*target);
    for (const fs::path& other : taken) {
      if (!is_one_file(*target, other)) continue;
      detail::fail_input("the report {} would overwrite {}; give it another name",
                         detail::in_quotes(*target), detail::in_quotes(other.string()));
    }
    taken.emplace_back(*target);
  }
}

int ReportTargets::deliver(const Report& report) const {
  print_result(json_ ? json_report(report) : terminal_report(report, stdout_takes_colour()));
  if (junit_) write_report(*junit_, junit_report(report));
  if (html_) write_report(*html_, html_report(report));
  return exit_status_for(report.verdict());
}

}  // namespace distinit::cli
