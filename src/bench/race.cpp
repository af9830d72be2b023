// The harness of distinit-bench: it times two sides in alternation, and measures peak memory.

#include "bench/race.hpp"

#include <malloc.h>

#include <algorithm>
#include <fstream>

#include "facts/files.hpp"
#include "support/fail.hpp"

namespace distinit::bench {
namespace {

Summary summarize(std::vector<double> values) {
  std::ranges::sort(values);
  const auto quartile = [&](std::size_t which) {
    const std::size_t scaled = which * (values.size() - 1);
    return (values[scaled / 4] + values[(scaled + 3) / 4]) / 2;
  };
  return {quartile(2), (quartile(3) - quartile(1)) / quartile(2)};
}

double status_mib(std::string_view field) {
  const std::string status = detail::read_system_file("/proc/self/status");
  return std::stod(status.substr(status.find(field) + field.size())) / 1024;
}

}  // namespace

Row race(std::string work, std::string peer, int rounds, const Contender& ours,
         const Contender& theirs) {
  ours();
  theirs();
  std::vector<double> our_times(rounds);
  std::vector<double> their_times(rounds);
  std::vector<double> ratios(rounds);
  for (int round = 0; round < rounds; ++round) {
    if (round % 2 == 1) their_times[round] = theirs();
    our_times[round] = ours();
    if (round % 2 == 0) their_times[round] = theirs();
    ratios[round] = our_times[round] / their_times[round];
  }
  return {std::move(work), std::move(peer), summarize(our_times), summarize(their_times),
          summarize(ratios).median};
}

double extra_mib_of(const std::function<void()>& work) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // Forgets the peak so far.
  const double before = status_mib("VmRSS:");
  work();
  return status_mib("VmHWM:") - before;
}

void require(bool is_right, std::string_view work) {
  if (!is_right) detail::fail(ErrorKind::divergence, "{} gave a wrong result", work);
}

}  // namespace distinit::bench
