#pragma once

#include <fmt/format.h>

#include <future>
#include <string>
#include <vector>

#include "support/launch.hpp"

// The faults of programs/faults.cpp, and what a job must say of each under any launcher.

namespace distinit::test {

inline constexpr int fault_timeout_seconds = 4;

struct FaultCase {
  std::string fault;
  std::string layout;
  int victim;
};

inline const Words all_faults{"exit-0", "exit-1",  "sleep",   "throw", "throw-while-others-work",
                              "return", "sigkill", "sigstop", "skip",  "unequal-sizes",
                              "cut-off"};

inline std::vector<FaultCase> whole_fault_table() {
  std::vector<FaultCase> cases;
  for (const std::string& fault : all_faults) {
    for (const int victim : {0, 4}) {
      if (fault != "cut-off") cases.push_back({fault, "6", victim});
      cases.push_back({fault, "3+1+2", victim});
    }
  }
  return cases;
}

inline bool is_before_start(const std::string& fault) {
  return fault.starts_with("exit") || fault == "sleep";
}

inline Words arguments_for(const FaultCase& test) {
  const char* const deadline =
      is_before_start(test.fault) ? "--init-timeout" : "--collective-timeout";
  // The faults that must end the job at once get no deadline to help them.
  const bool needs_deadline =
      is_before_start(test.fault) || test.fault == "sigstop" || test.fault == "cut-off";
  return {test.fault, std::to_string(test.victim), deadline,
          std::to_string(needs_deadline ? fault_timeout_seconds : 0)};
}

/// What the first error must say.
inline Words expected_words(const FaultCase& test) {
  const std::string rank =
      fmt::format("rank {} (node{})", test.victim, test.layout == "6" || test.victim < 3 ? 0 : 2);
  if (is_before_start(test.fault))
    return {"in MPI_Init", fmt::format("rank {} never reached dist_init()", test.victim)};
  if (test.fault.starts_with("throw"))
    return {"error: " + rank + ": uncaught exception: out of data"};
  if (test.fault == "return")
    return {"error: " + rank + ": exited with status 0", "waiting in allreduce_sum"};
  if (test.fault == "skip")
    return {"different calls", rank + ": allreduce_sum of 4 float32 at faults.cpp:"};
  if (test.fault == "unequal-sizes")
    return {rank + ": allreduce_sum of 3 float32", "allreduce_sum of 4 float32"};
  if (test.fault == "cut-off")
    return {"timed out", test.victim == 0 ? "for ranks 0-2 (node0)." : "for ranks 4-5 (node2)."};
  // MPI may see the death first.
  if (test.fault == "sigkill") return {rank};
  return {"timed out", "for " + rank};
}

/// The jobs mostly sleep, so some run at once. Each is checked on the caller's thread.
template <class Run, class Check>
void run_side_by_side(const std::vector<FaultCase>& cases, Run run_one, Check check_one) {
  skip_without_hosts();
  constexpr std::size_t side_by_side = 3;
  std::vector<std::future<Outcome>> jobs(cases.size());
  for (std::size_t i = 0; i < cases.size() + side_by_side; ++i) {
    if (i >= side_by_side) check_one(cases[i - side_by_side], jobs[i - side_by_side].get());
    if (i < cases.size()) jobs[i] = std::async(std::launch::async, run_one, cases[i]);
  }
}

}  // namespace distinit::test
