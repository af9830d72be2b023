#pragma once

#include <string_view>

namespace distinit::cli {

/// Writes to stdout. It does not throw, so that a rank can still end its job in step.
void print_result(std::string_view text);

/// Throws, with the cause of the first failure, if anything could not be written to stdout.
void require_result_written();

}  // namespace distinit::cli
