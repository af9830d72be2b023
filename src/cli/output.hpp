#pragma once

#include <string_view>

#include "support/findings.hpp"

namespace distinit::cli {

/// Writes to stdout. It does not throw, so that the rank still takes part in the job's last
/// collectives.
void print_result(std::string_view text);

/// Throws, with the cause of the first failure, if anything could not be written to stdout.
void require_result_written();

/// Throws the errors as one input error. If there are none, logs the warnings.
void throw_or_warn(const detail::Findings& findings);

}  // namespace distinit::cli
