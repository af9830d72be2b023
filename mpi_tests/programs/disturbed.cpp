// disturbed SCENARIO [distinit's flags]: collectives that a thread, a child, a signal or MPI
// disturbs. Each rank prints "key=value" words.

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <functional>
#include <map>
#include <thread>

#include "collective/job.hpp"
#include "show.hpp"

namespace {

using namespace std::chrono_literals;
using distinit::Context;
using distinit::Error;
using Clock = std::chrono::steady_clock;

/// The MPI calls at the end of this file run these, if they are set. A real probe may yield the
/// CPU, and then takes as long as the machine's load makes it.
std::function<int()> before_send;
std::function<void()> instead_of_probe;
thread_local int naps = 0;
thread_local bool next_nap_awaits_signal = false;

const Context& start(const distinit::Flags& flags) { return dist_init(flags, {.seed = 1}); }

void show_refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    show(fmt::format("kind={} {}", static_cast<int>(error.kind()), error.what()));
  }
}

double count_ranks(const Context& dist, double each = 1) {
  return exact_sum(dist, std::span(&each, 1), "ranks");
}

void threads(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  std::atomic<int> wrong = 0;
  std::atomic<int> refused = 0;
  // Whole buffers are copied and compared, since a loop is slow in a program that is not optimised.
  const std::vector<float> own(300000, 1000);
  const std::vector<float> total(own.size(), own.front() * static_cast<float>(dist.size()));
  const auto sum_often = [&] {
    for (int done = 0; done < 200;) {
      std::vector<float> values = own;
      try {
        allreduce_sum(dist, values, "either thread's");
        wrong += distinit::fingerprint(values) == distinit::fingerprint(total) ? 0 : 1;
        ++done;
      } catch (const Error& error) {
        if (error.kind() != distinit::ErrorKind::input) throw;
        ++refused;
      }
    }
  };
  {
    const std::jthread other(sum_often);
    sum_often();
  }
  show(fmt::format("wrong={} refused={}", wrong.load(), refused > 0));
}

/// At the moment when the first sum's data starts to move.
void thread_during_data(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  int sends = 0;
  before_send = [&] {
    if (dist.rank() == 0 && ++sends == 2) {
      std::jthread([&] { show_refusal([&] { count_ranks(dist); }); }).join();
    }
    return MPI_SUCCESS;
  };
  std::vector<float> values(300000, 1);
  allreduce_sum(dist, values);
  before_send = nullptr;
  show(fmt::format("sum={}", values.back()));
}

void forks(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  if (dist.rank() == 0 && fork() == 0) {
    show_refusal([&] { count_ranks(dist, 100); });
    _exit(0);
  }
  wait(nullptr);
  show(fmt::format("sum={}", count_ranks(dist)));
}

void funneled(const distinit::Flags& flags) {
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &granted);
  const Context& dist = start(flags);
  std::jthread([&] { show_refusal([&] { count_ranks(dist); }); }).join();
  show(fmt::format("sum={}", count_ranks(dist)));
  MPI_Finalize();
}

/// A child stops each rank for 9 s, while rank 1 has 3 s of work left.
void suspended(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  const pid_t rank = getpid();
  if (fork() == 0) {
    std::this_thread::sleep_for(300ms);
    kill(rank, SIGSTOP);
    std::this_thread::sleep_for(9s);
    kill(rank, SIGCONT);
    _exit(0);
  }
  for (int i = 0; dist.rank() == 1 && i < 30; ++i) std::this_thread::sleep_for(100ms);
  show(fmt::format("sum={}", count_ranks(dist)));
}

void exit_at_alarm() {
  // NOLINTNEXTLINE(bugprone-signal-handler): it is what programs do.
  std::signal(SIGALRM, [](int /*signal*/) { std::exit(0); });
}

/// The signal finds each rank asleep, and all but rank 1 in a barrier.
void exits_in_handler(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  exit_at_alarm();
  // On a busy machine, a waiting rank may take over a second to fall asleep.
  alarm(4);
  next_nap_awaits_signal = true;
  if (dist.rank() == 1) std::this_thread::sleep_for(10min);
  barrier(dist);
}

/// The signal finds rank 1 in one of distinit's MPI calls. MPI then blocks as if it held a lock.
void exits_inside_mpi(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  exit_at_alarm();
  if (dist.rank() == 1) {
    before_send = [is_locked = false]() mutable {
      return std::exchange(is_locked, true) ? pause() : std::raise(SIGALRM);
    };
  }
  barrier(dist);
}

void mpi_fails(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  bool has_failed = dist.rank() != 1;
  before_send = [&] { return std::exchange(has_failed, true) ? MPI_SUCCESS : MPI_ERR_INTERN; };
  std::string expected(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(MPI_ERR_INTERN, expected.data(), &length);
  try {
    count_ranks(dist);
  } catch (const Error& error) {
    show(fmt::format("system={} quoted={}", error.kind() == distinit::ErrorKind::system,
                     std::string_view(error.what()).find(expected.c_str()) != std::string::npos));
  }
  before_send = nullptr;
}

/// The root's data comes after rank 1 has given up, and has put its buffer to another use.
void data_after_timeout(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  std::vector<int> values(100, dist.rank() == 0 ? 7 : 0);
  bool has_slept = dist.rank() != 0;
  before_send = [&] {
    if (!std::exchange(has_slept, true)) std::this_thread::sleep_for(5s);
    return MPI_SUCCESS;
  };
  show_refusal([&] { broadcast(dist, std::span(values)); });
  before_send = nullptr;
  MPI_Barrier(dist.comm());
  if (dist.rank() == 1) show(fmt::format("overwritten={}", values.front() == 7));
  MPI_Barrier(dist.comm());
}

/// For a while each poll is as slow as one that moves the program's own data.
void busy_mpi(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  if (dist.rank() == 1) {
    MPI_Recv(nullptr, 0, MPI_BYTE, 0, 0, dist.comm(), MPI_STATUS_IGNORE);
    return barrier(dist);
  }
  naps = 0;
  int early_polls = 0;
  int slow_polls = 0;
  int naps_when_done = 0;
  instead_of_probe = [&] {
    if (naps == 0) ++early_polls;
    if (naps < 10 || slow_polls == 500) return;
    for (const auto end = Clock::now() + 100us; Clock::now() < end;) {
    }
    if (++slow_polls < 500) return;
    naps_when_done = naps;
    MPI_Send(nullptr, 0, MPI_BYTE, 1, 0, dist.comm());
  };
  barrier(dist);
  instead_of_probe = nullptr;
  show(fmt::format("polls_early={} naps={}", early_polls > 1, naps_when_done - 10));
}

void unequal_versions(const distinit::Flags& flags) {
  const Context& dist = start(flags);
  const distinit::detail::Comm& world = dist.job().connection->world();
  show_refusal([&] { require_same_version(world, dist.rank() == 0 ? 10203 : 400); });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  const int code = before_send ? before_send() : MPI_SUCCESS;
  return code != MPI_SUCCESS ? code : PMPI_Isend(data, count, type, peer, tag, comm, request);
}

extern "C" int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int* has_come, MPI_Status* status) {
  if (!instead_of_probe) return PMPI_Iprobe(peer, tag, comm, has_come, status);
  instead_of_probe();
  *has_come = 0;
  return MPI_SUCCESS;
}

extern "C" int nanosleep(const timespec* time, timespec* left) {
  ++naps;
  if (std::exchange(next_nap_awaits_signal, false)) return pause();
  errno = clock_nanosleep(CLOCK_MONOTONIC, 0, time, left);
  return errno == 0 ? 0 : -1;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const distinit::Flags flags(argc, argv);
  const std::map<std::string, void (*)(const distinit::Flags&)> scenarios{
      {"threads", threads},
      {"thread-during-data", thread_during_data},
      {"forks", forks},
      {"funneled", funneled},
      {"suspended", suspended},
      {"exits-in-handler", exits_in_handler},
      {"mpi-fails", mpi_fails},
      {"data-after-timeout", data_after_timeout},
      {"busy-mpi", busy_mpi},
      {"unequal-versions", unequal_versions},
      {"exits-inside-mpi", exits_inside_mpi}};
  scenarios.at(argc > 1 ? argv[1] : "")(flags);
}
