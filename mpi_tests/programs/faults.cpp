// faults FAULT RANK [distinit's flags]: five steps of training, in which RANK goes wrong. It
// catches nothing, as most programs do.

#include <fmt/format.h>

#include <csignal>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <thread>

#include "facts/launcher.hpp"

namespace {

using namespace std::chrono_literals;

void before_start(std::string_view fault) {
  if (fault == "exit-0") std::exit(0);
  if (fault == "exit-1") std::exit(1);
  if (fault == "sleep") std::this_thread::sleep_for(10min);
  if (fault == "late-start") std::this_thread::sleep_for(4s);
}

void in_step(std::string_view fault) {
  if (fault == "throw" || fault == "throw-while-others-work")
    throw std::runtime_error("out of data");
  if (fault == "sigkill") std::raise(SIGKILL);
  if (fault == "sigstop") std::raise(SIGSTOP);
  if (fault == "slow") std::this_thread::sleep_for(9s);
  if (fault == "cut-off") {
    // Only ever the network of a simulated host.
    const int status = std::system(
        "test -n \"$ON_HOSTS_EXEC\" && nft 'add table inet cut;"
        "add chain inet cut in { type filter hook input priority 0; policy drop; };"
        "add chain inet cut out { type filter hook output priority 0; policy drop; }'");
    if (status != 0) throw std::runtime_error("nft failed");
  }
}

int train(const distinit::Context& dist, std::string_view fault, std::string_view fault_of_others) {
  distinit::Audit audit(dist);
  for (int step = 0; step < 5; ++step) {
    const bool is_now = step == 2;
    if (is_now && fault == "return") return 0;
    if (is_now) in_step(fault);
    if (is_now && fault_of_others == "throw-while-others-work") std::this_thread::sleep_for(10min);

    std::vector<float> hundreds(is_now && fault == "unequal-sizes" ? 3 : 4, 100);
    std::vector<float> ones(4, 1);
    if (!is_now || fault != "skip") allreduce_sum(dist, hundreds);
    allreduce_sum(dist, ones);
    if (ones[0] != static_cast<float>(dist.size())) fmt::print("wrong value {}\n", ones[0]);
    audit.replicated(step, "ones", ones);
  }
  if (fault == "evaluate") std::this_thread::sleep_for(7s);
  if (dist.rank() == 0) fmt::print("trained\n");
  return fault == "fail-at-exit" ? 3 : 0;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const distinit::Flags flags(argc, argv);
  if (argc != 3) return 2;
  const int rank =
      distinit::detail::detect_launcher(distinit::detail::read_environment()).rank.value_or(0);
  const std::string_view victim = argv[2];
  const bool is_victim = victim == "all" || victim == std::to_string(rank);

  if (is_victim) before_start(argv[1]);
  // Open MPI hangs only if the rank is gone before its neighbours reach MPI_Init.
  if (argv[1] == std::string_view("exit-0")) std::this_thread::sleep_for(1500ms);
  const auto& dist = distinit::dist_init(flags, {.seed = 1});
  return is_victim ? train(dist, argv[1], "") : train(dist, "", argv[1]);
}
