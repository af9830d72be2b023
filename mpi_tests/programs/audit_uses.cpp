// Unusual ways to use an Audit: audit_uses USE [ARGUMENT].

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/startup.hpp"

namespace {

using distinit::Audit;
using distinit::Context;

void record_in_child(const Context& dist) {
  Audit audit(dist);
  try {
    audit.record(0, "child", 0, std::vector{1});
    fmt::print("the child recorded\n");
  } catch (const distinit::Error& error) {
    fmt::print("{}\n", error.what());
  }
  std::fflush(stdout);
}

/// A worker is started afresh, as Python's spawn does it.
void run_child(const Context& dist, const char* worker) {
  if (const pid_t child = fork(); child > 0) {
    waitpid(child, nullptr, 0);
    return;
  }
  if (worker != nullptr) execl(worker, worker, "worker", nullptr);
  record_in_child(dist);
  _exit(0);
}

/// Steps of three leaves with two records each, then as many records again within one step.
void record_many(const Context& dist, int count) {
  Audit audit(dist);
  for (int i = 0; i < count; ++i) {
    const int leaf = i % 3;
    if (leaf % dist.size() != dist.rank()) continue;
    audit.record(std::min(i, count / 2) / 6, "value", leaf, std::vector{i});
  }
  distinit::dist_finalize();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  if (dist.rank() == 0) fmt::print("{}\n", usage.ru_maxrss / 1024);
}

/// Each rank records its own leaf in each step. In step 100, one rank fails or stops answering.
void record_until_failure(const Context& dist, const std::string& failure) {
  Audit audit(dist);
  for (int step = 0;; ++step) {
    if (step == 100 && failure == "none") return;
    if (step == 100 && failure == "stuck" && dist.rank() == 1) pause();
    if (step == 100 && failure == std::to_string(dist.rank())) throw std::runtime_error("no data");
    distinit::barrier(dist);
    audit.record(step, "value", dist.rank(), std::vector{step});
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string use = argc > 1 ? argv[1] : "";
  const std::string argument = argc > 2 ? argv[2] : "";
  if (use == "worker") {
    record_in_child(distinit::detail::start_once({.sources = {}, .is_worker = true}));
    return 0;
  }
  const Context& dist = distinit::dist_init({.seed = 42});
  if (use == "on-rank" && dist.rank() == std::stoi(argument)) {
    Audit(dist).record(0, "score", 0, std::vector{7});
  } else if (use == "child") {
    // Before and after the rank has an Audit of its own.
    for (const int step : {0, 1}) {
      run_child(dist, argument == "spawned" ? argv[0] : nullptr);
      Audit(dist).replicated(step, "weights", std::vector{step});
    }
  } else if (use == "many") {
    record_many(dist, std::stoi(argument));
  } else if (use == "fails") {
    record_until_failure(dist, argument);
  } else if (use == "pause") {
    // It has its trace open, and has written nothing, while the shell command runs.
    Audit audit(dist);
    if (std::system(argument.c_str()) != 0) return 3;
    audit.replicated(0, "paused", std::vector{1});
  } else if (use == "late") {
    Audit audit(dist);
    distinit::dist_finalize();
    for (const int step : {5, 6}) audit.record(step, "late", 0, std::vector{1});
  }
  return 0;
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
