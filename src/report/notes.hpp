#pragma once

#include "report/report.hpp"
#include "support/environment.hpp"

namespace distinit::cli {

/// If the verdict is "identical", notes what the comparison could not have seen. `environment` is
/// the one that the runs were started with, if that is known.
void add_notes(Report& report, const detail::Environment& environment = {});

}  // namespace distinit::cli
