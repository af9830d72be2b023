// Handles `dist_init()` in a rank's child process, such as a data loader's worker. The child must
// not start MPI, so it reads the rank's context from an environment variable instead.

#include "runtime/children.hpp"

#include "facts/launcher.hpp"
#include "facts/processor.hpp"
#include "plan/json.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankNumbers, rank, size, local_rank, local_size, node_rank,
                                   node_count, cross_rank, cross_size)

namespace {

/// The identity under which this process would join a job. It is empty for a job of its own.
std::string launcher_identity(const Environment& environment) {
  const auto joined_values = [&](std::initializer_list<const char*> names) {
    std::string identity;
    for (const char* name : names) {
      if (const auto value = variable(environment, name)) identity += *value + ' ';
    }
    return identity;
  };
  const LauncherFacts launcher = detect_launcher(environment);
  if (is_torch_launcher(launcher))
    return launcher.size > 1 ? joined_values({"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"}) : "";
  return joined_values({"PMIX_NAMESPACE", "PMIX_RANK", "PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK",
                        "PMI_SIZE", "PALS_APID", "FLUX_JOB_ID"});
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

bool is_named_as_torch_rank() {
  const LauncherFacts launcher = detect_launcher(read_environment());
  return is_torch_launcher(launcher) && launcher.size > 1;
}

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
  // A process that was alone may start a job's ranks, as with torch.multiprocessing.spawn.
  if (ranks.size == 1 && is_named_as_torch_rank()) return false;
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
