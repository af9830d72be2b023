#pragma once

#include <functional>
#include <span>
#include <string>

#include "launch/job_shape.hpp"

namespace distinit::cli {

/// Replaces the calling process with a launcher that runs a program in that shape.
using StartLauncher =
    std::function<void(const JobShape&, std::span<const std::string> program, detail::Environment)>;

/// Runs `program`, and starts it again up to `max_restarts` times if it fails. Returns the last
/// exit status.
///
/// A new start uses the hosts that answer, without a host or a GPU that the job has named as
/// faulty. There is none after the user has interrupted the job, or if it has failed twice in a row
/// at the same step in the same way.
[[nodiscard]] int run_with_restarts(const StartLauncher& start, const JobShape& shape,
                                    std::span<const std::string> program,
                                    detail::Environment environment, int max_restarts);

}  // namespace distinit::cli
