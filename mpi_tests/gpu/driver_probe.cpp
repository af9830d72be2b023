// driver_probe COMMAND: a program that does not link CUDA, as `distinit` and Python do not.
//   describe prints the first GPU, and the versions of the driver, CUDA and NCCL
//   agree    fails unless the driver shows exactly the rank's GPUs
//   report   prints what the driver shows after dist_init()
//   early    the same, where CUDA was started before dist_init()
//   in-mpi   the same, where MPI_Init starts CUDA, as UCX does
//   plugin   sums through the plugin

#include <distinit/distinit.hpp>

#include "device/shared_communicators.hpp"
#include "gpu/probe.hpp"

namespace distinit::test {
namespace {

bool mpi_starts_cuda = false;

void report(const Context& dist) {
  int count = 0;
  const bool started = call_driver("cuDeviceGetCount", &count) == 0;
  std::string at_ordinals;
  const std::string current = current_gpu();
  const std::string visible = visible_gpus();
  for (const Gpu& gpu : dist.gpus()) at_ordinals += short_name(gpu.ordinal);
  say(dist, fmt::format("own{}; at its ordinal{}; current{}; contexts{}; visible{}; {}",
                        own_gpus(dist), at_ordinals, current, gpus_with_context(), visible,
                        started ? "started" : "not started"));
  barrier(dist);  // An exclusive GPU stays taken until all ranks have reported.
}

void describe(const Context& dist) {
  int driver = 0;
  call_driver("cuDriverGetVersion", &driver);
  const Gpu& gpu = dist.gpus().at(0);
  fmt::print("{} ({}). Driver API {}.{}, {}\n", gpu.uuid, gpu.name, driver / 1000,
             driver % 1000 / 10, detail::device::library_versions());
}

void use_plugin(const Context& dist) {
  say(dist, fmt::format("NCCL added up on {} GPUs", detail::device::try_nccl(dist)));
}

void probe(std::string_view command) {
  if (command == "early") visible_count();
  mpi_starts_cuda = command == "in-mpi";
  const Context& dist = dist_init({.seed = 1});
  if (command == "describe") return describe(dist);
  if (command == "plugin") return use_plugin(dist);
  if (command != "agree") return report(dist);
  on_every_rank(dist, [&] {
    expect(own_gpus(dist) == visible_gpus(),
           fmt::format("distinit has [{} ], the driver [{} ]", own_gpus(dist), visible_gpus()));
  });
  say(dist, fmt::format("sees {}", visible_count()));
}

}  // namespace
}  // namespace distinit::test

extern "C" int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  if (distinit::test::mpi_starts_cuda) distinit::test::visible_count();
  return PMPI_Init_thread(argc, argv, required, provided);
}

int main(int argc, char** argv) try {
  distinit::test::probe(argc > 1 ? argv[1] : "report");
} catch (const std::exception& error) {
  return distinit::report_failure(error);
}
