// Prints the CPUs that the kernel allows the main thread, and a thread older than dist_init().

#include <fmt/format.h>

#include <distinit/context.hpp>
#include <future>

#include "facts/processor.hpp"
#include "support/text.hpp"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  using distinit::detail::allowed_cpus;
  using distinit::detail::format_ranges;
  std::promise<void> started;
  auto older = std::async(std::launch::async, [&] {
    started.get_future().wait();
    return allowed_cpus();
  });
  const distinit::Context& dist = distinit::dist_init(distinit::Flags(argc, argv), {.seed = 1});
  started.set_value();
  fmt::print("rank={} planned={} main={} older={} threads={}\n", dist.rank(),
             format_ranges(dist.cpus()), format_ranges(allowed_cpus()), format_ranges(older.get()),
             dist.intra_op_threads());
}
