// The accessors of the public `Context`, which read the state of the process's `Job`.

#include <distinit/context.hpp>

#include "collective/channel.hpp"
#include "collective/job.hpp"

namespace distinit {

Context::Context(detail::Job& job) noexcept
    : Group(job, job.world, job.ranks.rank, job.ranks.size) {}

// Lets a user's function that takes a `Context` run on a group.
Context::Context(const Group& group) : Group(group) { detail::require_member(group); }

Group Context::world() const noexcept { return Context(job()); }

// Once the program has a group, other ranks may be waiting in it. `uses_groups` makes the library
// postpone a comparison across all ranks, which could then deadlock.
Group Context::local() const noexcept {
  job().uses_groups = true;
  return {job(), job().local, local_rank(), local_size()};
}

Group Context::cross() const noexcept {
  job().uses_groups = true;
  return {job(), job().cross, cross_rank(), cross_size()};
}

int Context::local_rank() const noexcept { return job().ranks.local_rank; }

int Context::local_size() const noexcept { return job().ranks.local_size; }

int Context::node_rank() const noexcept { return job().ranks.node_rank; }

int Context::node_count() const noexcept { return job().ranks.node_count; }

int Context::cross_rank() const noexcept { return job().ranks.cross_rank; }

int Context::cross_size() const noexcept { return job().ranks.cross_size; }

const std::string& Context::host() const noexcept { return job().facts.host; }

std::uint64_t Context::master_seed() const noexcept { return *job().options.seed; }

std::uint64_t Context::seed() const noexcept { return job().plan.seed; }

const std::vector<Gpu>& Context::gpus() const noexcept { return job().plan.gpu.devices; }

const std::vector<int>& Context::cpus() const noexcept { return job().plan.cpus; }

int Context::intra_op_threads() const noexcept { return job().plan.threads.intra_op; }

int Context::inter_op_threads() const noexcept { return job().plan.threads.inter_op; }

const Options& Context::options() const noexcept { return job().options; }

const std::vector<std::string>& Context::warnings() const noexcept {
  return job().plan.findings.warnings;
}

MPI_Comm Context::local_comm() const noexcept { return job().connection->local().handle; }

MPI_Comm Context::cross_comm() const noexcept { return job().connection->cross().handle; }

const char* version() noexcept { return DISTINIT_VERSION; }

}  // namespace distinit
