// group_faults SCENARIO [WAIT] [distinit's flags]: four ranks in groups, where something goes wrong
// or is unusual. Rank 3 is the one that fails, while rank 1 waits for it in the way that WAIT
// names.

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cfenv>
#include <csignal>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <map>
#include <thread>

#include "show.hpp"
#include "support/footprint.hpp"
#include "support/random_plan.hpp"
#include "support/trials.hpp"

namespace {

using namespace std::chrono_literals;
using namespace distinit;
using namespace distinit::test;

/// Ranks 0 and 2, and ranks 1 and 3. On two hosts each spans both.
Group pair_of(const Context& dist) { return dist.split(dist.rank() % 2, 0, "pair"); }

void get_stuck() { std::this_thread::sleep_for(10min); }

[[noreturn]] void work_for_ever(const Group& group) {
  for (std::array values{0.0F};; std::this_thread::sleep_for(50ms)) allreduce_sum(group, values);
}

void wait_for_partner(const Group& pair, std::string_view how) {
  std::array values{1.0F};
  if (how == "receive") return receive(pair, values, 1, "last");
  if (how == "send") return send(pair, values, 1, "last");
  if (how == "sum") return allreduce_sum(pair, values, "last");
  Work work = allreduce_async(pair, values, Op::sum, "last");
  while (!work.test()) std::this_thread::sleep_for(1ms);
}

/// The other pair is healthy, and never ends by itself.
int one_fails(const Context& dist, std::string_view fault, std::string_view how) {
  const Group pair = pair_of(dist);
  barrier(pair);
  if (dist.rank() % 2 == 0) work_for_ever(pair);
  if (dist.rank() == 1) wait_for_partner(pair, how);
  if (dist.rank() == 1) return 0;

  if (fault == "exit-0") std::exit(0);
  if (fault == "exit-1") std::exit(1);
  if (fault == "throw") throw std::runtime_error("out of data");
  if (fault == "sigstop") std::raise(SIGSTOP);
  std::array<float, 2> values{};
  if (fault == "mismatch" && how == "receive") send(pair, values, 0, "last");
  if (fault == "mismatch") allreduce_sum(pair, values, "last");
  const Work unseen = fault == "unseen-mismatch" ? send_async(pair, values, 0, "last") : Work();
  get_stuck();
  return 0;
}

/// The other pair has finished.
void late_mismatch(const Context& dist) {
  const Group pair = pair_of(dist);
  barrier(pair, dist.rank() == 3 ? "odd" : "usual");
}

/// Rank 0, which would report the mismatch, goes on without a look at its `Work`.
void ignored_mismatch(const Context& dist) {
  const Group pair = pair_of(dist);
  Work work = barrier_async(pair, dist.rank() == 2 ? "odd" : "usual");
  if (dist.rank() != 0) work.wait();
  barrier(dist);
}

/// Rank 0 waits for rank 1, and that for rank 3. Rank 2 has nothing to do with it.
void chain(const Context& dist) {
  const Group pair = pair_of(dist);
  const Group row = dist.split(dist.rank() / 2, 0, "row");
  if (dist.rank() >= 2) get_stuck();
  // Rank 0 is the first to run out of time.
  if (dist.rank() == 1) std::this_thread::sleep_for(1s);
  barrier(dist.rank() == 0 ? row : pair);
}

void deadlock(const Context& dist) {
  const std::array groups{dist.split(0, 0, "first"), dist.split(0, 0, "second")};
  barrier(groups[dist.rank() % 2]);
}

void both_send(const Context& dist) {
  const Group pair = pair_of(dist);
  if (dist.rank() % 2 == 0) work_for_ever(pair);
  send(pair, std::array{1}, 1 - pair.rank());
}

void sends_to_itself(const Context& dist) {
  if (dist.rank() == 3) send(dist, std::array{1}, 3);
}

/// Rank 3 ends before the others have started their side.
void ends_with_work(const Context& dist, bool finalizes) {
  const Group pair = pair_of(dist);
  if (dist.rank() != 3) MPI_Barrier(dist.comm());
  std::vector<Started> all;
  for (const TrialKind kind : {TrialKind::allreduce, TrialKind::ring, TrialKind::tree_scatter}) {
    for (const Group& group : {pair, dist.world()})
      all.push_back(start_trial(group, {.kind = kind, .bytes = 300000, .is_async = true}));
  }
  if (dist.rank() == 3) {
    MPI_Barrier(dist.comm());
    if (!finalizes) std::exit(0);
    dist_finalize();
  }
  bool is_right = true;
  for (Started& started : all) {
    for (Work& work : started.works) work.wait();
    is_right = is_right && started.is_right();
  }
  show(fmt::format("right={}", is_right));
}

/// Nobody ever sends what rank 3 is about to receive.
void throws_past_receive(const Context& dist) {
  const Group pair = pair_of(dist);
  if (dist.rank() != 3) return barrier(dist);
  std::array values{0};
  [[maybe_unused]] const Work work = receive_async(pair, values, 0);
  throw std::runtime_error("out of data");
}

int unwinds_past_receive(const Context& dist) {
  try {
    throws_past_receive(dist);
  } catch (const std::exception& error) {
    return report_failure(error);
  }
  return 0;
}

void forks(const Context& dist) {
  const Group pair = pair_of(dist);
  if (dist.rank() != 3) MPI_Barrier(dist.comm());
  Started started = start_trial(pair, {.bytes = 300000, .is_async = true});
  if (dist.rank() == 3) {
    if (fork() == 0) {
      try {
        started.works[0].wait();
      } catch (const Error& error) {
        show(error.what());
      }
      return;
    }
    int status = -1;
    wait(&status);
    show(fmt::format("child={}", status));
    MPI_Barrier(dist.comm());
  }
  started.works[0].wait();
  show(fmt::format("right={}", started.is_right()));
}

void traced(const Context& dist) {
  const Group pair = pair_of(dist);
  Audit audit(pair);
  for (int step = 0; step < 3; ++step) {
    // Only the pair without rank 0 depends on the seed.
    std::vector<double> weights(5, dist.rank() % 2 == 0 ? step : static_cast<double>(dist.seed()));
    allreduce_sum(pair, weights);
    audit.replicated(step, "weights", weights);
  }
}

void follows_plan(const Context& dist) {
  const std::int64_t threads = footprint().threads;
  const std::string failures = run_random_plan(dist, 1, 60);
  const Group group = dist.split(0);
  barrier(group);
  const Footprint now = footprint();
  show(fmt::format("{}rank={} right={} new_threads={} shares_memory={}", failures, dist.rank(),
                   failures.empty(), now.threads - threads, now.host_memories > 0));
}

/// Rank 0 has its sum and ends, while rank 2 still passes it on to rank 3, which is busy.
void ends_before_others(const Context& dist) {
  const Group group = dist.split(dist.rank() == 1 ? MPI_UNDEFINED : 0, dist.rank() == 0 ? 1 : 0);
  if (!group) return;
  barrier(group);
  std::vector<float> values(4096, 1);
  if (dist.rank() == 0) std::this_thread::sleep_for(1500ms);
  Work work = allreduce_async(group, values);
  if (dist.rank() == 3) {
    for (int i = 0; i < 50 && !work.test(); ++i) std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(8s);
  }
  work.wait();
  show(fmt::format("sum={}", values.back()));
}

/// Rank 0's sum is the one that is polled when the world's barrier finds that rank 3 has gone. The
/// last message of the sum before it is still in its buffer.
void fault_during_other_call(const Context& dist) {
  const Group row = dist.split(dist.rank() / 2);
  if (dist.rank() == 3) {
    std::this_thread::sleep_for(1s);
    return;
  }
  const Work pending = barrier_async(dist);
  for (int step = 1; step <= 2 && dist.rank() < 2; ++step) {
    if (dist.rank() == 1 && step == 2) std::this_thread::sleep_for(4s);
    std::array values{step * (dist.rank() == 0 ? 1 : 100)};
    allreduce(row, values);
    if (dist.rank() == 0) show(fmt::format("sum{}={}", step, values[0]));
  }
}

/// Only the progress thread of rank 0 adds, and it started before the rounding was changed.
void rounds_upward(const Context& dist) {
  barrier_async(dist).wait();
  const auto sum_is_one = [&] {
    std::array values{dist.rank() == 0 ? 1.0F : 1e-20F};
    if (dist.rank() != 0) std::this_thread::sleep_for(100ms);
    Work work = allreduce_async(dist, values);
    if (dist.rank() == 0) std::this_thread::sleep_for(500ms);
    work.wait();
    return values[0] == 1;
  };
  const bool to_nearest = sum_is_one();
  std::fesetround(FE_UPWARD);
  show(fmt::format("nearest={} upward={}", to_nearest, sum_is_one()));
}

/// One of rank 0's threads waits in a split, while another starts a second.
void splits_in_two_threads(const Context& dist) {
  const std::array parents{dist.split(0), dist.split(0)};
  const auto split = [&](int parent) {
    try {
      static_cast<void>(parents.at(parent).split(0));
    } catch (const Error& error) {
      show(fmt::format("refused={}", std::string_view(error.what()).find("one at a time") !=
                                         std::string_view::npos));
    }
  };
  if (dist.rank() != 0) {
    std::this_thread::sleep_for(2s);
    return split(0);
  }
  const std::jthread first(split, 0);
  std::this_thread::sleep_for(1s);
  split(1);
}

/// With `limits_files`, ranks 2 and 3 cannot make shared memory.
int run_in_own_mpi(const Flags& flags, int level, bool limits_files,
                   void (*scenario)(const Context&) = follows_plan) {
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, level, &granted);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const rlimit small_files{4096, 4096};
  if (limits_files && rank >= 2) setrlimit(RLIMIT_FSIZE, &small_files);
  scenario(dist_init(flags, {.seed = 1}));
  return MPI_Finalize();
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const Flags flags(argc, argv);
  const std::string name = argc > 1 ? argv[1] : "";
  if (name == "funneled") return run_in_own_mpi(flags, MPI_THREAD_FUNNELED, false);
  if (name == "serialized") return run_in_own_mpi(flags, MPI_THREAD_SERIALIZED, false);
  if (name == "no-shared-memory") return run_in_own_mpi(flags, MPI_THREAD_MULTIPLE, true);
  if (name == "two-splits")
    return run_in_own_mpi(flags, MPI_THREAD_SERIALIZED, false, splits_in_two_threads);
  if (name == "ends-before-others")
    return run_in_own_mpi(flags, MPI_THREAD_FUNNELED, true, ends_before_others);

  const Context& dist = dist_init(flags, {.seed = 1});
  if (argc > 2) return one_fails(dist, name, argv[2]);
  if (name == "unwinds-past-receive") return unwinds_past_receive(dist);
  const std::map<std::string, void (*)(const Context&)> scenarios{
      {"late-mismatch", late_mismatch},
      {"ignored-mismatch", ignored_mismatch},
      {"chain", chain},
      {"deadlock", deadlock},
      {"both-send", both_send},
      {"sends-to-itself", sends_to_itself},
      {"exits-with-work", [](const Context& job) { ends_with_work(job, false); }},
      {"finalizes-with-work", [](const Context& job) { ends_with_work(job, true); }},
      {"throws-past-receive", throws_past_receive},
      {"forks", forks},
      {"fault-during-other-call", fault_during_other_call},
      {"rounds-upward", rounds_upward},
      {"traced", traced}};
  scenarios.at(name)(dist);
}
