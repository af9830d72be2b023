#include "launch/restarts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "launch/job_watcher.hpp"
#include "runtime/stop_signals.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// More launchers at once would slow this host, and make healthy hosts look silent.
constexpr std::size_t hosts_probed_at_once = 64;
constexpr const char* excluded_gpus_variable = "DISTINIT_EXCLUDE_GPUS";

/// How one start of the job has ended.
struct JobFailure {
  int status = 0;
  std::optional<std::int64_t> step;
  std::string error;

  bool operator==(const JobFailure&) const = default;

  [[nodiscard]] std::string describe() const {
    const std::string when = step ? fmt::format(" in step {}", *step) : "";
    if (status == detail::unfinished_status) return "the job saved and stopped at a signal" + when;
    std::string cause = error;
    if (cause.empty() && status > 128 && status <= 128 + SIGRTMAX)
      cause = fmt::format("signal {} ended a rank", status - 128);
    return fmt::format("the job failed{} with status {}{}{}", when, status,
                       cause.empty() ? "" : ": ", cause);
  }
};

int total_slots(const std::vector<HostSlots>& hosts) {
  int total = 0;
  for (const HostSlots& host : hosts) total += *host.slots;
  return total;
}

/// The hosts that a job may use, and the shape of its next start.
class HostPool {
 public:
  HostPool(const JobShape& shape, bool is_allocation)
      : next_(shape), is_local_(shape.hosts.empty() && !is_allocation) {
    if (shape.hosts.empty()) return;
    hosts_ = counted_hosts(shape);
    most_ranks_ = total_slots(filled_hosts(shape));
  }

  [[nodiscard]] const JobShape& next_shape() const { return next_; }

  /// If the user has named no hosts, the ranks' reports show those of the scheduler's job.
  void learn_hosts(const JobReport& report) {
    if (!hosts_.empty() || is_local_) return;
    for (const auto& [rank, name] : report.host_of_rank) {
      auto host = std::ranges::find(hosts_, name, &HostSlots::name);
      if (host == hosts_.end()) host = hosts_.insert(host, {.name = name, .slots = 0});
      ++*host->slots;
    }
    most_ranks_ = total_slots(hosts_);
  }

  /// Drops the faulty rank's GPU or else its host, and says which. Returns "" if it cannot.
  std::string drop_faulty(const JobReport& report) {
    const bool has_gpu = !report.faulty_gpu.empty();
    if (is_local_) {
      const int ranks = next_.ranks.value_or(next_.ranks_per_host.value_or(1));
      if (!has_gpu || ranks == 1) return "";
      next_ = {.ranks = ranks - 1};
      return report.faulty_gpu + ", which computed wrongly";
    }
    const auto host = std::ranges::find(hosts_, host_of_faulty_rank(report), &HostSlots::name);
    if (host == hosts_.end() || (!has_gpu && *host->slots == total_slots(hosts_))) return "";
    host->slots = has_gpu ? *host->slots - 1 : 0;
    use_answering_hosts();
    return fmt::format("{}{}{}, which computed wrongly", report.faulty_gpu, has_gpu ? " of " : "",
                       host->name);
  }

  /// Asks each host to run a trivial program. Returns whether the answers have changed.
  bool probe(JobWatcher& watcher, const std::function<void(const JobShape&)>& start_probe) {
    const std::set<std::string> before = std::exchange(silent_, {});
    std::erase_if(hosts_, [](const HostSlots& host) { return host.slots == 0; });
    for (std::size_t first = 0; first < hosts_.size(); first += hosts_probed_at_once) {
      const auto part =
          std::span(hosts_).subspan(first, std::min(hosts_probed_at_once, hosts_.size() - first));
      std::vector<JobWatcher::Probe> probes;
      for (const HostSlots& host : part) {
        const JobShape one_rank{.hosts = {{.name = host.name, .slots = 1}}};
        probes.push_back({[=] { start_probe(one_rank); }, !before.contains(host.name)});
      }
      const std::vector<bool> has_answered = watcher.probe(probes);
      for (std::size_t index = 0; index < part.size(); ++index) {
        if (!has_answered[index]) silent_.insert(part[index].name);
      }
    }
    if (silent_ == before) return false;
    use_answering_hosts();
    return true;
  }

  [[nodiscard]] const std::set<std::string>& silent_hosts() const { return silent_; }

 private:
  /// The user may know a host by another name than the host itself does.
  [[nodiscard]] std::string host_of_faulty_rank(const JobReport& report) const {
    int rank = *report.faulty_rank;
    if (next_.hosts.empty())
      return report.host_of_rank.contains(rank) ? report.host_of_rank.at(rank) : "";
    for (const HostSlots& host : filled_hosts(next_)) {
      if (rank < *host.slots) return host.name;
      rank -= *host.slots;
    }
    return "";
  }

  void use_answering_hosts() {
    next_ = {.hosts = hosts_};
    std::erase_if(next_.hosts, [this](const HostSlots& host) {
      return host.slots == 0 || silent_.contains(host.name);
    });
    next_.ranks = std::min(most_ranks_, total_slots(next_.hosts));
  }

  JobShape next_;
  bool is_local_;
  std::vector<HostSlots> hosts_;
  int most_ranks_ = 0;
  std::set<std::string> silent_;
};

void exclude_gpu(detail::Environment& environment, const std::string& uuid) {
  const std::string earlier =
      detail::variable(environment, excluded_gpus_variable).value_or("none");
  environment[excluded_gpus_variable] =
      detail::lower_case(earlier) == "none" ? uuid : earlier + "," + uuid;
}

void report_lost_steps(std::int64_t reached, std::int64_t resumed) {
  const auto lost = static_cast<std::size_t>(std::max<std::int64_t>(reached - resumed, 0));
  detail::log_notice(fmt::format("the training goes on with step {}, and has lost {}", resumed,
                                 detail::counted(lost, "finished step")));
}

int give_up_restarting(const JobFailure& failure, std::string_view reason) {
  detail::log_verbatim(LogLevel::error, fmt::format("{}\n  It is not started again, since {}",
                                                    failure.describe(), reason));
  return failure.status;
}

}  // namespace

int run_with_restarts(const StartLauncher& start, const JobShape& shape,
                      std::span<const std::string> program, detail::Environment environment,
                      int max_restarts) {
  environment[detail::events_variable] = "1";
  HostPool pool(shape, is_in_allocation(environment));
  JobWatcher watcher;
  std::optional<JobFailure> previous;
  std::optional<std::int64_t> reached;
  for (int restarts = 0;; ++restarts) {
    JobReport report;
    const int status = watcher.run([&] { start(pool.next_shape(), program, environment); }, report,
                                   [&] {
                                     if (reached) report_lost_steps(*reached, *report.first_step);
                                   });
    // Ranks that do not catch the request to stop yet are killed by it.
    const bool is_answer_to_stop =
        status == detail::unfinished_status || status == 128 + SIGUSR1 || status == 128 + SIGUSR2;
    const bool has_stopped = is_answer_to_stop && watcher.was_asked_to_stop();
    if (status == 0 || has_stopped || watcher.was_interrupted()) return status;
    if (report.last_step) reached = report.last_step;
    // After a kill, it is a matter of timing which error the other ranks have had the time to tell.
    const JobFailure failure{status, report.last_step, status > 128 ? "" : report.error};
    if (restarts == max_restarts)
      return give_up_restarting(failure, fmt::format("--max-restarts is {}", max_restarts));

    pool.learn_hosts(report);
    std::vector<std::string> left_out;
    if (std::string faulty = report.faulty_rank ? pool.drop_faulty(report) : ""; !faulty.empty()) {
      left_out.push_back(std::move(faulty));
      if (!report.faulty_gpu.empty()) exclude_gpu(environment, report.faulty_gpu);
    }
    const bool have_hosts_changed = pool.probe(watcher, [&](const JobShape& one_rank) {
      start(one_rank, std::array{std::string("true")}, environment);
    });
    if (watcher.was_interrupted()) return status;
    if (pool.next_shape().ranks == 0) return give_up_restarting(failure, "no host answers");
    const bool has_remedy = have_hosts_changed || !left_out.empty();
    if (failure == std::exchange(previous, failure) && !has_remedy)
      return give_up_restarting(failure, "it has failed twice at that point in the same way");

    for (const std::string& host : pool.silent_hosts())
      left_out.push_back(host + ", which does not answer");
    const std::optional<int> ranks = pool.next_shape().ranks;
    detail::log_notice(
        fmt::format("{}\n  Restart {} of {}{}{}{}", failure.describe(), restarts + 1, max_restarts,
                    ranks ? " on " + detail::counted(*ranks, "rank") : "",
                    left_out.empty() ? "" : ", without ", fmt::join(left_out, ", and ")));
  }
}

}  // namespace distinit::cli
