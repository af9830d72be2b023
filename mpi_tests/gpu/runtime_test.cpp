// distinit::cuda under a real launcher, on the mocks for CUDA and NCCL.

#include <fmt/format.h>

#include "device/inventory.hpp"
#include "gpu/mock_job.hpp"
#include "support/catch.hpp"

namespace distinit::test {
namespace {

/// The job failed with one message, and within the mocks' rules.
void check_failure(const Outcome& outcome, const std::string& message) {
  CHECK(outcome.status != 0);
  CHECK_FALSE(outcome.timed_out);
  CHECK(occurrences(outcome.err, message) == 1);
  CHECK_THAT(outcome.err, !contains("misuse"));
}

TEST_CASE("no rank or thread leaves a context on GPU 0") {
  const Words variables{"MOCK_GPUS=8", "DISTINIT_GPU_VISIBILITY=select"};
  const Outcome outcome = run_probe("8", {"gpu_probe", "threads"}, variables);
  INFO(outcome);
  CHECK(outcome.status == 0);
  for (int rank = 0; rank < 8; ++rank) {
    CHECK_THAT(outcome.out, contains(fmt::format("rank {0}: contexts {0:08}\n", rank)));
  }
  const Outcome control = run_probe("2", {"gpu_probe", "unbound"}, variables);
  CHECK_THAT(control.err, contains("contexts on [ 00000000 00000001 ]"));
}

TEST_CASE("with narrow, even a thread that was never bound finds only the rank's GPU") {
  const Outcome outcome = run_probe("2", {"gpu_probe", "unbound"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, contains("rank 1: contexts 00000001\n"));
}

TEST_CASE("the ordinal is found by UUID, without a context") {
  const Outcome reordered = run_probe("1", {"gpu_probe", "device", "0:CUDA_VISIBLE_DEVICES=2,3,0"});
  CHECK_THAT(reordered.out, contains("device 2 is 00000000; contexts."));

  const Outcome hidden = run_probe("1", {"gpu_probe", "device", "0:CUDA_VISIBLE_DEVICES=2,3"});
  INFO(hidden);
  check_failure(hidden, "CUDA shows 2 GPUs, but not this rank's GPU-00000000");

  const Outcome on_cpu = run_probe("1", {"gpu_probe", "device"}, {"DISTINIT_GPUS=none"});
  check_failure(on_cpu, "this rank has 0 GPUs");
}

TEST_CASE("a sum uses the first of two GPUs, and leaves the thread on the one it had") {
  const Outcome outcome = run_probe("2", {"gpu_probe", "second-gpu"}, {"DISTINIT_GPUS_PER_RANK=2"});
  INFO(outcome);
  CHECK_THAT(outcome.out, contains("rank 0: current 00000001") && contains("1: current 00000003"));
  check_failure(outcome, "is on CUDA device 1, but this rank's is 0");
}

TEST_CASE("the memory options reach the pool") {
  const auto pool = [](const Words& options) {
    return run_probe("1", {"gpu_probe", "memory"}, options).out;
  };
  CHECK_THAT(pool({}), contains("gave 1024 MiB, and gives memory back"));
  CHECK_THAT(pool({"DISTINIT_GPU_MEMORY_LIMIT=256"}), contains("gave 256 MiB, and gives"));
  CHECK_THAT(pool({"DISTINIT_GPU_MEMORY_GROWTH=off"}), contains("gave 1024 MiB, and keeps"));
  CHECK_THAT(pool({"DISTINIT_GPU_MEMORY_LIMIT=2%", "DISTINIT_GPU_MEMORY_GROWTH=off"}),
             contains("gave 320 MiB, and keeps"));
}

TEST_CASE("communicators span the ranks that have a GPU, and end with the job") {
  const GpuOutcome outcome = run_probe("3+1+2", {"gpu_probe", "nccl"}, {"MOCK_GPUS=2"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, contains("rank 1: world 1 of 5, sum 13; host 1 of 2, sum 1\n"));
  CHECK_THAT(outcome.out, contains("rank 2: world outside 5; host outside 2\n"));
  CHECK_THAT(outcome.out, contains("rank 3: world 2 of 5, sum 13; host 0 of 1, sum 3\n"));
  CHECK_THAT(outcome.out, contains("rank 5: world 4 of 5, sum 13; host 1 of 2, sum 9\n"));
  CHECK(occurrences(outcome.nccl_log, "start") == 10);
  CHECK(occurrences(outcome.nccl_log, "destroy") == 10);
}

TEST_CASE("a sum may outlive CUDA") {
  const GpuOutcome outcome = run_probe("2", {"gpu_probe", GENERATE("sum", "finalize")});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK(occurrences(outcome.out, "total 4\n") == 2);
  CHECK(occurrences(outcome.nccl_log, "destroy") == 2);
  CHECK_THAT(outcome.err, !contains("through the host"));
}

TEST_CASE("ranks that share a GPU are named before NCCL starts") {
  const Words shared{"MOCK_GPUS=2", "DISTINIT_GPU_OVERFLOW=share"};
  const GpuOutcome refused = run_probe("3", {"gpu_probe", "nccl"}, shared);
  INFO(refused);
  check_failure(refused, "NCCL needs a GPU for each rank, but ranks 0-1");
  CHECK_THAT(refused.err, contains("share GPU-00000000-aaaa"));
  CHECK(refused.nccl_log.empty());

  const GpuOutcome summed = run_probe("3", {"gpu_probe", "sum"}, shared);
  CHECK(occurrences(summed.out, "total 4\n") == 3);
  CHECK(occurrences(summed.err, "through the host") == 1);
  CHECK(summed.nccl_log.empty());

  const Outcome apart = run_probe("3", {"gpu_probe", "nccl", "1:NCCL_HOSTID=other"}, shared);
  CHECK_THAT(apart.out, contains("rank 1: world 1 of 3, sum 3"));
}

TEST_CASE("MIG slices of one GPU sum through the host") {
  const Words slices{"MOCK_MIG_SLICES=2",
                     "CUDA_VISIBLE_DEVICES=MIG-00000000-0001,MIG-00000000-0000"};
  const Outcome summed = run_probe("2", {"gpu_probe", "sum"}, slices);
  INFO(summed);
  CHECK(occurrences(summed.out, "total 4\n") == 2);
  CHECK_THAT(summed.err, contains("share MIG slices of the GPU at 0000:3b:00.0"));
}

TEST_CASE("unequal NCCL versions and settings are named before NCCL starts") {
  const ScratchFolder folder;
  const GpuOutcome outcome =
      run_probe("4", {"gpu_probe", "nccl", "1:MOCK_NCCL_VERSION=22105", "2:NCCL_DEBUG=INFO",
                      "3:NCCL_CONF_FILE=" + folder.write("nccl.conf", "NCCL_ALGO=Tree\n")});
  INFO(outcome);
  check_failure(outcome, "NCCL would hang");
  CHECK_THAT(outcome.err, contains("NCCL 2.21.5, NCCL_ALGO unset"));
  CHECK_THAT(outcome.err, contains("NCCL_ALGO='TREE'") && contains("ranks 0,2"));
  CHECK_THAT(outcome.err, !contains("NCCL_DEBUG") && !contains("NCCL_PROTO"));
  CHECK(outcome.nccl_log.empty());
}

TEST_CASE("sums go through the host, with one warning, where NCCL would hang or is too old") {
  const auto [variable, reason] = GENERATE(table<std::string, std::string>({
      {"1:NCCL_PROTO=LL", "NCCL_PROTO='LL'"},
      {"1:MOCK_NCCL_VERSION=21304", "NCCL is older than 2.14"},
  }));
  const GpuOutcome outcome = run_probe("2", {"gpu_probe", "sum", variable});
  INFO(outcome);
  CHECK(occurrences(outcome.out, "total 4\n") == 2);
  CHECK(occurrences(outcome.err, "through the host") == 1);
  CHECK_THAT(outcome.err, contains(reason) && contains("rank 1"));
  CHECK(outcome.nccl_log.empty());
}

TEST_CASE("a sum of 1 GiB on 8 ranks takes at most 16 NCCL groups and 16 launches") {
  const Outcome outcome = run_probe("8", {"gpu_probe", "sum-calls"}, {"MOCK_GPUS=8", "MOCK_DRY=1"});
  INFO(outcome);
  CHECK(occurrences(outcome.out, ": 10 groups, 8 launches\n") == 8);
}

TEST_CASE("no room for the scratch on one rank is an error on all, which loses nothing") {
  const Outcome outcome = run_probe("2", {"gpu_probe", "scratch"}, {"MOCK_FREE_MIB=16384,5"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK(occurrences(outcome.out, "out of memory (CUDA error 2). Free some") == 2);
  CHECK(occurrences(outcome.out, "totals 1 and 2\n") == 2);
}

TEST_CASE("a fault on one rank ends the job, and every communicator is aborted") {
  const auto [fault, message] = GENERATE(table<std::string, std::string>({
      {"1:MOCK_CUDA_VERSION=11080", "the driver is for CUDA 11.8, and this distinit needs"},
      {"1:MOCK_CUDA_ERROR=803", "restart the host"},
      {"1:MOCK_COMPUTE_MODES=0,2", "compute mode"},
      {"1:MOCK_FREE_MIB=16384,0", "bytes on the GPU failed: out of memory"},
      {"0:MOCK_NCCL_FAULT=id-error", "ncclGetUniqueId failed"},
      {"1:MOCK_NCCL_FAULT=start-error", "Connection refused"},
      {"1:MOCK_NCCL_FAULT=transfer-error", "Connection closed by remote peer"},
  }));
  const GpuOutcome outcome = run_probe("3", {"gpu_probe", "sum", fault});
  INFO(fault << outcome << outcome.nccl_log);
  check_failure(outcome, message);
  CHECK_THAT(outcome.err, contains("rank " + fault.substr(0, 1)));
  CHECK(outcome.out.empty());
  if (fault.find("NCCL_FAULT") != std::string::npos && !outcome.nccl_log.empty()) {
    CHECK_THAT(outcome.nccl_log, contains("abort") && !contains("destroy"));
  }
}

TEST_CASE("NCCL that hangs is aborted at the deadline") {
  const auto [fault, call] = GENERATE(table<std::string, std::string>({
      {"1:MOCK_NCCL_FAULT=start-hang", "the start of NCCL"},
      {"1:MOCK_NCCL_FAULT=transfer-hang", "allreduce_sum of 64 float32"},
  }));
  const GpuOutcome outcome =
      run_probe("2", {"gpu_probe", "two-groups", fault}, {"DISTINIT_COLLECTIVE_TIMEOUT=5"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK_FALSE(outcome.timed_out);
  CHECK_THAT(outcome.err, contains(call) && contains("timed out") && !contains("misuse"));
  CHECK_THAT(outcome.nccl_log, contains("abort"));
}

TEST_CASE("a fault ends the process before a stream that waits can go on with wrong values") {
  const auto [fault, message] = GENERATE(table<std::string, std::string>({
      {"1:MOCK_NCCL_FAULT=transfer-error", "Connection closed by remote peer"},
      {"1:MOCK_NCCL_FAULT=transfer-hang", "timed out: all ranks have made the call"},
  }));
  const GpuOutcome outcome =
      run_probe("2", {"gpu_probe", "on-stream", fault}, {"DISTINIT_COLLECTIVE_TIMEOUT=3"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK_FALSE(outcome.timed_out);
  CHECK_THAT(outcome.err,
             contains(message) && contains("so the process ends here") && !contains("misuse"));
  CHECK_THAT(outcome.out, !contains("total"));
}

TEST_CASE("a fault is thrown as usual once the transfer that a stream waits for has finished") {
  const GpuOutcome outcome = run_probe("2", {"gpu_probe", "fail-on-stream"});
  INFO(outcome);
  check_failure(outcome, "a made-up fault");
  CHECK_THAT(outcome.out, contains("total 2\n"));
  CHECK_THAT(outcome.err, !contains("the process ends"));
}

TEST_CASE("our communicators have a bounded number of channels, whose memory is logged") {
  const Outcome outcome = run_probe("3", {"gpu_probe", "on-stream"}, {"DISTINIT_LOG_LEVEL=info"});
  INFO(outcome);
  CHECK(occurrences(outcome.out, "total 3\n") == 3);
  // The mock takes 1 MiB for each channel to each peer, and has 32 channels by default.
  CHECK(occurrences(outcome.err, "NCCL's communicator of 3 ranks takes about 32 MiB") == 3);
}

TEST_CASE("an abort that hangs ends the process, with the first error", "[long]") {
  const Outcome outcome = run_probe("2", {"gpu_probe", "sum"}, {"MOCK_NCCL_FAULT=abort-hang"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK_FALSE(outcome.timed_out);
  CHECK_THAT(outcome.err, contains("Connection closed") && contains("did not stop within 20 s"));
}

TEST_CASE("a user's wait for NCCL has a deadline of its own", "[long]") {
  const Outcome outcome =
      run_probe("2", {"gpu_probe", "pause"}, {"DISTINIT_COLLECTIVE_TIMEOUT=10"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, contains("rank 1: world 1 of 2, sum 1"));
}

TEST_CASE("a rank that fails between sums aborts NCCL instead of waiting for it") {
  const GpuOutcome outcome = run_probe("2", {"gpu_probe", "leave"});
  INFO(outcome);
  check_failure(outcome, "the data is bad");
  CHECK_THAT(outcome.nccl_log, contains("abort") && !contains("destroy"));
}

TEST_CASE("the plugin reaches NCCL from a program that does not link CUDA") {
  const Outcome outcome = run_probe("3", {"driver_probe", "plugin"}, {"MOCK_GPUS=2"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK(occurrences(outcome.out, "NCCL added up on 2 GPUs") == 3);

  check_failure(run_probe("2", {"driver_probe", "plugin"}, {"MOCK_NCCL_FAULT=bad-sum"}),
                "wrong sum");
}

TEST_CASE("with the real CUDA libraries and no GPU, sums run on the CPU") {
  const Outcome outcome =
      run(mpirun("2") + Words{"env", "CUDA_VISIBLE_DEVICES=", test_program("gpu_probe"), "sum"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  CHECK(occurrences(outcome.out, "total 4\n") == 2);
  CHECK_THAT(outcome.err, !contains("distinit"));
}

TEST_CASE("gpu-check passes what works, and fails what does not", "[long]") {
  const ScratchFolder folder;
  const Words variables = mock_variables(folder) + Words{"MOCK_GPUS=1"};
  // The mock cannot run the kernel that draws.
  const Outcome outcome =
      run({source_path("scripts/gpu-check"), "--build", build_path(""), "--logs",
           folder.path("logs"), "commands", "visibility", "contexts", "memory", "nccl", "random"},
          variables);
  INFO(outcome);
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.out, contains("(Mock GPU)") && contains("14 passed and 1 failed"));
  CHECK_THAT(read_file(folder.path("logs/15-random.log")), contains("cuda::fill failed"));
}

TEST_CASE("gpu-check sees an abort, and leaves NCCL alone once it has hung", "[long]") {
  const ScratchFolder folder;
  const Words check{source_path("scripts/gpu-check"), "--build", build_path(""), "--logs",
                    folder.path("logs")};
  const Outcome aborted = run(check + Words{"aborts"}, mock_variables(folder));
  INFO(aborted);
  CHECK(aborted.status == 0);

  const Outcome hung =
      run(check + Words{"sums"}, mock_variables(folder) + Words{"MOCK_NCCL_FAULT=start-hang"});
  INFO(hung);
  CHECK(occurrences(hung.out, "NCCL hung in an earlier row") == 2);
  CHECK_THAT(hung.out, contains("1 passed and 1 failed"));
}

TEST_CASE("the inventory knows a GPU by its UUID, whatever MPI takes for a host") {
  using detail::device::GpuReport;
  const detail::HostMap host_map{.host_of = {0, 1, 1}, .host_names = {"a", "b"}};
  const GpuReport first{.uuid = "GPU-1", .pci_bus_id = "0000:3b:00.0"};
  const GpuReport second{.uuid = "GPU-2", .pci_bus_id = "0000:3b:00.0"};
  CHECK_THAT(make_inventory(std::vector{first, second, first}, host_map).shared_gpus,
             contains("ranks 0,2") && contains("GPU-1"));

  const auto inventory = make_inventory(std::vector{first, GpuReport{}, second}, host_map);
  CHECK(inventory.shared_gpus.empty());
  CHECK(inventory.members == std::vector{0, 2});
  CHECK_THAT(inventory.host_fallback_reason, contains("no GPU for rank 1"));
}

TEST_CASE("a variable beats nccl.conf, whose comments and line ends do not count") {
  detail::Environment mixed{{"NCCL_ALGO", "ring"}};
  detail::device::add_nccl_conf(mixed, "#NCCL_NET=IB\r\n\r\nNCCL_ALGO=Tree\r\nNCCL_PROTO=LL\r\n");
  CHECK(detail::device::nccl_settings(mixed) ==
        detail::device::nccl_settings({{"NCCL_ALGO", "Ring"}, {"NCCL_PROTO", "LL"}}));
  CHECK(detail::device::nccl_settings(mixed) !=
        detail::device::nccl_settings({{"NCCL_ALGO", "Ring"}}));
}

}  // namespace
}  // namespace distinit::test
