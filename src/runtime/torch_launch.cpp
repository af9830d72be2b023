#include "runtime/torch_launch.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "bootstrap/discovery.hpp"
#include "bootstrap/pmi_relay.hpp"
#include "bootstrap/pmi_server_thread.hpp"
#include "facts/files.hpp"
#include "runtime/deadline.hpp"
#include "support/fail.hpp"
#include "support/immortal.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// The threads of the server and the relay run until the process ends, so this is never destroyed.
struct TorchLaunch {
  std::optional<PmiServerThread> server;
  std::atomic<bool> is_fault_known = false;

  /// Guards the members below, which `InitTimeout`'s thread reads.
  std::mutex mutex;
  std::optional<TorchJob> job;
  std::optional<PmiRelay> relay;
  bool was_key_refused = false;
};

TorchLaunch& the_launch() { return immortal<TorchLaunch>(); }

/// torchrun may itself run under srun or mpirun. MPI must not find that launcher's variables.
constexpr auto outer_launcher_prefixes =
    std::to_array<std::string_view>({"PMI_", "PMIX_", "MPI_LOCAL", "SLURM_", "OMPI_COMM_WORLD_",
                                     "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix"});

/// Starts MPI with `added` in place of an outer launcher's variables, and then undoes both changes.
/// So the rank's children inherit nothing of its connection.
void start_mpi_with(const Environment& added, const Environment& inherited) {
  struct Restorer {
    std::map<std::string, std::optional<std::string>> values;
    ~Restorer() {
      for (const auto& [name, value] : values) write_variable(name, value);
    }
  } restorer;
  for (const auto& [name, value] : inherited) {
    const auto has_prefix = [&name = name](std::string_view start) {
      return name.starts_with(start);
    };
    if (std::ranges::none_of(outer_launcher_prefixes, has_prefix)) continue;
    restorer.values[name] = value;
    write_variable(name, std::nullopt);
  }
  for (const auto& [name, value] : added) {
    restorer.values[name] = raw_variable(inherited, name);
    write_variable(name, value);
  }
  start_mpi();
}

/// MPICH's network libraries listen on every interface, although one host needs only shared memory.
/// These variables keep them on loopback, unless the user has chosen their transports.
Environment loopback_variables(const Environment& environment) {
  Environment variables{
      {"UCX_NET_DEVICES", "lo"}, {"FI_TCP_IFACE", "lo"}, {"FI_SOCKETS_IFACE", "lo"}};
  if (variable(environment, "UCX_TLS")) variables.erase("UCX_NET_DEVICES");
  std::erase_if(variables,
                [&](const auto& entry) { return variable(environment, entry.first).has_value(); });
  return variables;
}

/// Equal for processes that can share memory. Containers on one machine may have one host name, and
/// still be unable to.
std::string machine_identity(const std::string& host) {
  std::string identity = host + read_system_file("/proc/sys/kernel/random/boot_id");
  for (const char* path : {"/dev/shm", "/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    if (stat(path, &status) == 0) identity += fmt::format(" {}:{}", status.st_dev, status.st_ino);
  }
  return fmt::format("{:016x}", hash_of(identity));
}

/// Short at first, so that start-up is quick, and longer later, to spare rank 0's host.
std::chrono::milliseconds pause_after_waiting_since(Clock::time_point start) {
  const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
  return std::clamp<std::chrono::milliseconds>(waited / 20, 5ms, 500ms);
}

[[noreturn]] void end_after_loss(int lost, const std::string& host, const LauncherFacts& launcher) {
  // The launcher should see the lost rank end first, since it reports that one as the cause. A rank
  // that can learn of the fault through MPI also gets time to raise its error.
  std::this_thread::sleep_for(1s);
  // Each host has its own output, so the first of its remaining ranks reports.
  const int local_rank = launcher.local_rank.value_or(0);
  const bool reports = local_rank == 0 || (local_rank == 1 && launcher.rank == lost + 1);
  if (!reports) std::this_thread::sleep_for(500ms);
  if (!reports || the_launch().is_fault_known) end_stuck_process("");

  const std::vector<int> missing = torch_arrivals()->missing;
  end_stuck_process(with_own_name(fmt::format(
      "rank {}{} has ended {}, so the job ends. That rank's output or its launcher's tells why",
      lost, host.empty() ? "" : fmt::format(" ({})", host),
      missing.empty()
          ? "in the middle of the job"
          : fmt::format("while start-up waited for {} {}", missing.size() == 1 ? "rank" : "ranks",
                        format_ranges(missing)))));
}

PmiRelay::Handlers handlers_for(const LauncherFacts& launcher) {
  return {
      .on_rank_lost = [launcher](int rank,
                                 const std::string& host) { end_after_loss(rank, host, launcher); },
      .on_abort =
          [](int status) {
            remove_mpi_segments();
            // Only the lowest byte counts, and the launcher must see a failure.
            _exit(status % 256 != 0 ? status : 1);
          }};
}

void start_server(const TorchJob& job) {
  Socket listener = Socket::listen_locally(job.local_name);
  if (!listener) {
    fail_input(
        "another process on this host is already rank 0 of a job with MASTER_PORT {}; give each "
        "job "
        "a port of its own, and each process a RANK of its own",
        job.port != 0 ? std::to_string(job.port) : "unset");
  }
  the_launch().server.emplace(job.size, std::move(listener), end_stuck_process);
}

/// Throws unless the refusal may come from another job's server, which an old entry has led to.
void handle_refusal(const TorchJob& job, const PmiMessage& refusal) {
  if (refusal.text("reason") == "size") {
    fail_input("WORLD_SIZE is {} on rank {}, but {} on rank 0; give all ranks the same", job.size,
               job.rank, refusal.number("size").value_or(0));
  }
  if (refusal.text("reason") == "rank") {
    fail_input(
        "another process is already rank {} of this job; give each process a RANK of its own, and "
        "each job a MASTER_PORT of its own",
        job.rank);
  }
  const std::scoped_lock lock(the_launch().mutex);
  the_launch().was_key_refused = true;
}

/// Makes one attempt to join rank 0's server. Returns whether it has succeeded.
bool try_to_join(const TorchJob& job, const RankFacts& facts) {
  auto [socket, key] = connect_to_rank_zero(job);
  const std::string greeting = socket ? socket.receive_line().value_or("") : "";
  if (!greeting.starts_with("cmd=distinit ")) return false;
  if (greeting != pmi_server_greeting)
    fail_input("rank {} has another release of distinit than rank 0; install one on all hosts",
               job.rank);

  std::string host = facts.host;
  std::ranges::replace_if(host, [](char letter) { return letter <= ' '; }, '_');
  if (!socket.send_line(fmt::format("cmd=join key={} rank={} size={} machine={} host={}", key,
                                    job.rank, job.size, machine_identity(facts.host), host))) {
    return false;
  }
  // To give up on a slow server now would look like the end of this rank.
  const std::string line = socket.receive_line(endless_patience).value_or("");
  const std::optional<PmiMessage> answer = PmiMessage::parse(line);
  if (answer && answer->command() == "refused") handle_refusal(job, *answer);
  if (!answer || answer->command() == "refused") return false;

  const std::scoped_lock lock(the_launch().mutex);
  the_launch().relay.emplace(std::move(socket), line, handlers_for(facts.launcher));
  return true;
}

/// Returns when all ranks have joined. After an error, a second call goes on where this one
/// stopped.
void meet_all_ranks(const TorchJob& job, const RankFacts& facts, void (*check_interrupt)()) {
  TorchLaunch& launch = the_launch();
  if (job.rank == 0 && !launch.server) start_server(job);
  const Clock::time_point start = Clock::now();
  while (!launch.relay && !try_to_join(job, facts)) {
    check_interrupt();
    std::this_thread::sleep_for(pause_after_waiting_since(start));
  }

  bool may_need_listener = job.rank == 0 && !job.is_on_one_host;
  while (!launch.relay->wait_for_welcome(pause_after_waiting_since(start))) {
    check_interrupt();
    if (!may_need_listener) continue;
    auto [listener, key] = listen_for_other_hosts(job);
    may_need_listener = !listener;
    if (listener) launch.server->open_to_other_hosts(std::move(listener), std::move(key));
  }
}

}  // namespace

void start_mpi_under_torch_launcher(const RankFacts& facts, void (*check_interrupt)()) {
  const Environment environment = read_environment();
  const TorchJob job = read_torch_job(environment);
  // Without this setting, Open MPI 4 would start a daemon for a job of one.
  if (job.size == 1) return start_mpi_with({{"OMPI_MCA_ess_singleton_isolated", "1"}}, environment);
  if (!has_mpich_abi()) {
    fail_input(
        "{} started {} ranks, and only an MPI with MPICH's ABI can run there, but this is {}. For "
        "Python, install distinit's wheel with its extra: pip install 'distinit[mpich]'. For C++, "
        "build distinit with -DMPI_CXX_COMPILER= set to MPICH's mpicxx, which pip install mpich "
        "provides. Or start the job with distinit run",
        facts.launcher.name, job.size, mpi_name());
  }
  {
    const std::scoped_lock lock(the_launch().mutex);
    the_launch().job = job;
  }
  meet_all_ranks(job, facts, check_interrupt);
  PmiRelay& relay = *the_launch().relay;
  Environment for_mpich{{"PMI_FD", std::to_string(relay.take_mpi_descriptor())},
                        {"PMI_RANK", std::to_string(job.rank)},
                        {"PMI_SIZE", std::to_string(job.size)},
                        {"MPIR_CVAR_PMI_VERSION", "1"}};
  if (relay.is_on_one_machine()) for_mpich.merge(loopback_variables(environment));
  start_mpi_with(for_mpich, environment);
}

std::optional<TorchArrivals> torch_arrivals() {
  TorchLaunch& launch = the_launch();
  const std::scoped_lock lock(launch.mutex);
  if (!launch.job) return std::nullopt;
  const TorchJob& job = *launch.job;
  TorchArrivals arrivals{.missing = launch.relay ? launch.relay->missing_ranks() : std::vector{0}};
  if (!launch.relay && launch.was_key_refused) {
    arrivals.other_cause =
        "A rank 0 did answer, but with another TORCHELASTIC_RUN_ID or DISTINIT_JOB_SECRET";
  } else if (!launch.relay && !job.is_on_one_host) {
    arrivals.other_cause =
        fmt::format("This rank has looked for it at {} port {}", in_quotes(job.address), job.port);
  } else if (job.is_on_one_host && !job.expects_store) {
    arrivals.other_cause = fmt::format(
        "MASTER_ADDR is {}, so only processes on this host can join; on several hosts, set it to "
        "rank 0's host",
        job.address.empty() ? "not set" : in_quotes(job.address));
  }
  return arrivals;
}

void leave_torch_launch(bool has_met) {
  the_launch().is_fault_known = !has_met;
  if (has_met && is_torch_launch()) the_launch().relay->leave();
}

bool is_torch_launch() { return the_launch().relay.has_value(); }

}  // namespace distinit::detail
