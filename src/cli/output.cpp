#include "cli/output.hpp"

#include <fmt/ranges.h>

#include <cerrno>
#include <cstdio>
#include <distinit/log.hpp>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// A stream remembers that it failed, but not why, and MPI_Finalize overwrites errno.
int first_output_error = 0;

}  // namespace

void print_result(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
  if (first_output_error == 0 && std::ferror(stdout) != 0) first_output_error = errno;
}

void require_result_written() {
  print_result("");
  if (std::ferror(stdout) == 0) return;
  detail::fail(ErrorKind::system, "cannot write the result: {}",
               detail::system_message(first_output_error));
}

void throw_or_warn(const detail::Findings& findings) {
  if (!findings.errors.empty()) detail::fail_input("{}", fmt::join(findings.errors, "; "));
  for (const std::string& warning : findings.warnings) log(LogLevel::warn, warning);
}

}  // namespace distinit::cli
