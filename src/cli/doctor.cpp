// `distinit doctor`: surveys every rank, diagnoses the job on rank 0, and tries a sum over MPI and
// one over NCCL.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <distinit/collectives.hpp>

#include "cli/commands.hpp"
#include "cli/doctor/diagnosis.hpp"
#include "cli/output.hpp"
#include "cli/placement.hpp"
#include "device/shared_communicators.hpp"
#include "facts/launcher.hpp"
#include "plan/json.hpp"
#include "report/escape.hpp"
#include "runtime/startup.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"
#include "transport/mpi.hpp"

namespace distinit::cli {
namespace {

using detail::counted;
using Diagnoses = std::vector<Diagnosis>;

constexpr std::array severity_names{"ok", "note", "problem"};

/// Collective. Calls MPI directly, because distinit's own sums use shared memory within a host. The
/// message is long enough to exercise MPI's protocol for large messages.
Diagnosis try_mpi_sum(const Context& dist) {
  // The buffer is static, because MPI may still write to it after the sum has timed out.
  static std::vector<std::int64_t> values;
  values.resize(1U << 17U);
  const std::int64_t size = dist.size();
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = dist.rank() + i;

  detail::Channel& channel = detail::channel_of(dist);
  channel.agree({.kind = "doctor's sum over MPI"});
  detail::Transfers sum(dist.comm());
  sum.start_sum(values);
  channel.wait_until([&] { return sum.test(); });
  on_every_rank(dist, [&] {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] == size * (size - 1) / 2 + size * i) continue;
      detail::fail(ErrorKind::system, "element {} of a sum over MPI is wrong", i);
    }
  });
  return {.check = "mpi-sum",
          .severity = Urgency::ok,
          .message = fmt::format("a sum of 1 MiB over MPI is right on {}", counted(size, "rank"))};
}

/// Collective.
Diagnosis try_nccl_sum(const Context& dist) {
  if (!detail::device::built_with_cuda()) {
    return {"nccl-sum",
            Urgency::note,
            {},
            "NCCL was not tried, since this build has no CUDA",
            "Build with -DDISTINIT_CUDA=ON"};
  }
  const int gpus = detail::device::try_nccl(dist);
  return {.check = "nccl-sum",
          .severity = Urgency::ok,
          .message = fmt::format("a sum over NCCL is right on {}", counted(gpus, "GPU"))};
}

/// Collective. Whether every rank has a GPU of its own. Without that, NCCL is sure to fail.
bool can_use_nccl(const Context& dist, const Placement& job, const Diagnoses& found) {
  const auto has_gpu = [](const detail::RankPlan& plan) { return !plan.gpu.devices.empty(); };
  bool can = std::ranges::all_of(job.plans, has_gpu) &&
             std::ranges::count(found, "shared-gpu", &Diagnosis::check) == 0;
  broadcast(dist, std::span(&can, 1));
  return can;
}

void try_sums(const Context& dist, const Placement& job, Diagnoses& found) {
  Diagnosis failure{.check = "mpi-sum",
                    .remedy =
                        "Check the network between these hosts, and name its interface: "
                        "--mca btl_tcp_if_include for Open MPI, -iface for MPICH"};
  try {
    found.push_back(try_mpi_sum(dist));
    if (!can_use_nccl(dist, job, found)) return;
    failure = {.check = "nccl-sum", .remedy = "Run again with NCCL_DEBUG=INFO on every rank"};
    found.push_back(try_nccl_sum(dist));
  } catch (const Error& error) {
    failure.message = error.what();
    found.push_back(failure);
  }
}

std::size_t problems_in(const Diagnoses& found) {
  return std::ranges::count(found, Urgency::problem, &Diagnosis::severity);
}

std::string doctor_json(const Placement& job, const Diagnoses& found) {
  detail::Json document{{"format", 1},
                        {"size", job.facts.size()},
                        {"problems", problems_in(found)},
                        {"build", detail::Json::object()},
                        {"findings", detail::Json::array()}};
  for (const auto& [name, value] : build_features()) document["build"][name] = value;
  for (const Diagnosis& finding : found) {
    document["findings"].push_back(
        {{"check", finding.check},
         {"severity", severity_names.at(static_cast<std::size_t>(finding.severity))},
         {"ranks", finding.ranks},
         {"message", finding.message},
         {"remedy", finding.remedy}});
  }
  return document.dump(2, ' ', false, detail::Json::error_handler_t::replace) + '\n';
}

std::string doctor_text(const Placement& job, const Diagnoses& found) {
  const detail::HostMap host_map = host_map_of(job);
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, value] : build_features()) rows.push_back({name, value});
  if (!job.facts.empty()) {
    const std::string& launcher = job.facts.front().launcher.name;
    rows.push_back({"job", fmt::format("{} on {}, started by {}", counted(job.facts.size(), "rank"),
                                       counted(host_map.host_names.size(), "host"),
                                       launcher.empty() ? "no launcher" : launcher)});
  }
  rows.emplace_back();
  for (const Diagnosis& finding : found) {
    std::string text = finding.ranks.empty() ? "" : host_map.describe(finding.ranks) + ": ";
    text += finding.message + (finding.remedy.empty() ? "" : "\n-> " + finding.remedy);
    std::string label = severity_names.at(static_cast<std::size_t>(finding.severity));
    for (const std::string_view line : detail::split(text, '\n')) {
      rows.push_back({std::exchange(label, ""), std::string(line)});
    }
  }
  const std::size_t problems = problems_in(found);
  return printable(fmt::format("{}\n{} found\n", aligned(rows),
                               problems == 0 ? "No problem" : counted(problems, "problem")));
}

/// Start-up refuses to run under the wrong launcher, but here that is a finding like any other.
std::optional<Diagnosis> wrong_launcher(const detail::LauncherFacts& launcher) {
  if (!detail::is_mpi_running()) return std::nullopt;
  const auto conflict = launcher_conflict(launcher, detail::mpi_world_size(), detail::mpi_name());
  if (!conflict) return std::nullopt;
  const std::size_t stop = conflict->find(". ");  // The second sentence is the remedy.
  return Diagnosis{.check = "wrong-launcher",
                   .message = conflict->substr(0, stop),
                   .remedy = conflict->substr(stop + 2)};
}

class DoctorCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"--json", &json_, "Print one JSON document"}};
  }

  int run(const Invocation& invocation) override {
    const Context* dist = nullptr;
    try {
      // Start-up's warnings come back as findings, and a check should not hang for half an hour.
      dist = &dist_init(invocation.flags, {.init_timeout = Seconds(120),
                                           .collective_timeout = Seconds(60),
                                           .log_level = LogLevel::error});
    } catch (const Error&) {
      const detail::LauncherFacts& launcher = detail::the_job().facts.launcher;
      const std::optional<Diagnosis> finding = wrong_launcher(launcher);
      if (!finding) throw;
      // If the launcher gives no size and rank 0 has no neighbour on its host, rank 0 cannot notice
      // the conflict. Rank 1 then reports it.
      const bool reports_for_rank_zero = !launcher.size && launcher.rank == 1 &&
                                         (!launcher.local_size || launcher.local_rank != 1);
      return conclude(launcher.rank.value_or(0) == 0 || reports_for_rank_zero, {}, {*finding});
    }
    const JobSurvey job_survey = gather_survey(*dist);
    Diagnoses found = dist->rank() == 0 ? diagnose(job_survey) : Diagnoses{};
    try_sums(*dist, job_survey.placement, found);
    return conclude(dist->rank() == 0, job_survey.placement, found);
  }

 private:
  /// Only the rank that reports fails, since a launcher kills the job at the first failure.
  [[nodiscard]] int conclude(bool reports, const Placement& job, const Diagnoses& found) const {
    if (reports) print_result(json_ ? doctor_json(job, found) : doctor_text(job, found));
    if (detail::the_job().progress->has_failed()) return exit_found_problem;
    dist_finalize();
    return reports && problems_in(found) > 0 ? exit_found_problem : exit_ok;
  }

  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace distinit::cli
