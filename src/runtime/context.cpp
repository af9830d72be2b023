#include <distinit/context.hpp>

#include "collective/job.hpp"
#include "support/immortal.hpp"

namespace distinit {

detail::Job& detail::the_job() { return immortal<Job>(); }

int Context::rank() const noexcept { return job_->ranks.rank; }

int Context::size() const noexcept { return job_->ranks.size; }

int Context::local_rank() const noexcept { return job_->ranks.local_rank; }

int Context::local_size() const noexcept { return job_->ranks.local_size; }

int Context::node_rank() const noexcept { return job_->ranks.node_rank; }

int Context::node_count() const noexcept { return job_->ranks.node_count; }

int Context::cross_rank() const noexcept { return job_->ranks.cross_rank; }

int Context::cross_size() const noexcept { return job_->ranks.cross_size; }

const std::string& Context::host() const noexcept { return job_->facts.host; }

std::uint64_t Context::master_seed() const noexcept { return *job_->options.seed; }

std::uint64_t Context::seed() const noexcept { return job_->plan.seed; }

const std::vector<Gpu>& Context::gpus() const noexcept { return job_->plan.gpu.devices; }

const std::vector<int>& Context::cpus() const noexcept { return job_->plan.cpus; }

int Context::intra_op_threads() const noexcept { return job_->plan.threads.intra_op; }

int Context::inter_op_threads() const noexcept { return job_->plan.threads.inter_op; }

const Options& Context::options() const noexcept { return job_->options; }

const std::vector<std::string>& Context::warnings() const noexcept {
  return job_->plan.findings.warnings;
}

MPI_Comm Context::comm() const noexcept { return job_->connection->world().comm; }

MPI_Comm Context::local_comm() const noexcept { return job_->connection->local().comm; }

MPI_Comm Context::cross_comm() const noexcept { return job_->connection->cross().comm; }

const char* version() noexcept { return DISTINIT_VERSION; }

}  // namespace distinit
