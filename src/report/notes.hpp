#pragma once

#include "report/report.hpp"
#include "support/environment.hpp"

namespace distinit::cli {

/// If the report passes, adds notes on what the comparison could not have detected. `environment`
/// holds the variables that the runs were started with, if they are known.
void add_notes(Report& report, const detail::Environment& environment = {});

}  // namespace distinit::cli
