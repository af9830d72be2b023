#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <map>
#include <string>
#include <vector>

#include "plan/plan.hpp"
#include "support/environment.hpp"

namespace distinit::cli {

/// What `doctor` learns of one rank beyond the facts of start-up.
struct Survey {
  /// What should be the same on every rank, by its name in messages, such as "NVIDIA driver".
  std::map<std::string, std::string> traits{};
  /// The variables of NCCL, Gloo and MPI that the diagnosis looks at.
  detail::Environment variables{};
  /// As `network_addresses()` gives them.
  std::vector<std::string> addresses{};
  /// As `own_name_addresses()` gives them. Only asked for on several hosts.
  std::vector<std::string> named{};
  std::string boot_id{};
  std::uint64_t free_shm_bytes = 0;
  /// The ranks of its host could not map the memory that distinit's collectives go through.
  bool lacks_shared_memory = false;
  /// The host has InfiniBand, RoCE, EFA or Slingshot.
  bool has_fabric = false;
  /// UCX was built without support for threads. Only asked on a host with a fabric.
  bool ucx_lacks_threads = false;
  double mpi_init_seconds = 0;
};

/// A whole job, by rank.
struct JobSurvey {
  detail::Placement placement;
  std::vector<Survey> surveys;
};

/// Collective. Rank 0 gets the surveys of all ranks, and the other ranks get an empty result.
[[nodiscard]] JobSurvey gather_survey(const Context& dist);

/// What this build supports, as names and versions.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> build_features();

}  // namespace distinit::cli
