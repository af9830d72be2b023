// Handles `dist_init()` in a rank's child process, such as a data loader's worker. The child must
// not start MPI, so it reads the rank's context from an environment variable instead.

#include "runtime/children.hpp"

#include "facts/processor.hpp"
#include "plan/json.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankNumbers, rank, size, local_rank, local_size, node_rank,
                                   node_count, cross_rank, cross_size)

namespace {

/// The identity under which MPI_Init would register this process with the launcher.
std::string launcher_identity(const Environment& environment) {
  std::string identity;
  for (const char* name : {"PMIX_NAMESPACE", "PMIX_RANK", "PMI_FD", "PMI_PORT", "PMI_ID",
                           "PMI_RANK", "PMI_SIZE", "PALS_APID", "FLUX_JOB_ID"}) {
    if (const auto value = variable(environment, name)) identity += *value + ' ';
  }
  return identity;
}

/// Returns a JSON object only if this process descends from a rank.
Json read_parent_context() {
  return Json::parse(variable(read_environment(), parent_variable).value_or(""), nullptr,
                     /*allow_exceptions=*/false);
}

bool has_parents_identity(const Json& context) {
  const std::string identity = launcher_identity(read_environment());
  return context.is_object() && !identity.empty() && context.at("launcher") == identity;
}

}  // namespace

bool would_pass_for_parent() { return has_parents_identity(read_parent_context()); }

void export_parent_context(const Job& job) {
  RankPlan plan = job.plan;
  plan.findings = {};
  const Json context{
      {"launcher", job.facts.launcher.rank ? launcher_identity(read_environment()) : ""},
      {"ranks", nlohmann::json(job.ranks)},
      {"settings", json_of(job.facts.settings)},
      {"plan", json_of(plan)}};
  write_variable(parent_variable,
                 context.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

bool start_as_child(bool is_worker, Job& job) {
  const Json context = read_parent_context();
  if (!context.is_object() || job.connection || is_mpi_running()) return false;

  const auto ranks = nlohmann::json(context.at("ranks")).get<RankNumbers>();
  if (!is_worker) {
    if (!has_parents_identity(context)) return false;
    fail_input(
        "dist_init() was called in a child process of rank {}, which MPI would mistake for that "
        "rank; start this program with a launcher of its own, outside the job",
        ranks.rank);
  }
  become_child_process();
  job.ranks = ranks;
  job.facts.host = host_name();
  job.options = options_of(settings_from(context.at("settings")));
  job.plan = plan_from(context.at("plan"));
  set_log_level(*job.options.log_level);
  set_own_name(fmt::format("rank {} ({})", ranks.rank, job.facts.host));
  return true;
}

}  // namespace distinit::detail
