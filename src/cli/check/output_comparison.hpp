#pragma once

#include <filesystem>
#include <vector>

#include "cli/check/tracer.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// Compares two files, or two folders with everything in them. There is a result for each file and
/// link, and for each entry that only one side has. The results call the two paths `name`.
///
/// Files are compared byte by byte. If the bytes of a file of tensors differ, `tracer` compares
/// its values.
[[nodiscard]] std::vector<OutputComparison> compare_outputs(const std::filesystem::path& name,
                                                            const std::filesystem::path& expected,
                                                            const std::filesystem::path& found,
                                                            const Tracer& tracer);

}  // namespace distinit::cli
