#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "facts/topology.hpp"

// The files that `plan` reads. Each call throws an input error that names the file.

namespace distinit::cli {

/// The whole file, without a byte-order mark.
[[nodiscard]] std::string read_plan_input(const std::string& path);

/// From `lstopo FILE.xml`.
[[nodiscard]] detail::SavedMachine saved_machine_from(std::string_view xml, std::string_view path);

/// From `distinit info --json`: every rank's facts, by rank, validated for planning.
[[nodiscard]] std::vector<detail::RankFacts> saved_job_from(std::string_view json,
                                                            std::string_view path);

}  // namespace distinit::cli
