// Operations for which only a stream waits. The mock GPUs end the process if a wait is missing.

#include <distinit/distinit.hpp>
#include <list>

#include "gpu/gpu_job.hpp"
#include "gpu/probe.hpp"
#include "support/catch.hpp"

namespace distinit::test {
namespace {

/// While it lives, the mock NCCL moves nothing, so a host that waits for a transfer never returns.
/// It does nothing on a real GPU.
class HeldTransfers {
 public:
  HeldTransfers() { call_driver("mockHoldTransfers", 1); }
  HeldTransfers(const HeldTransfers&) = delete;
  HeldTransfers& operator=(const HeldTransfers&) = delete;
  ~HeldTransfers() { call_driver("mockHoldTransfers", 0); }
};

TEST_CASE("the host goes on while streams wait for a row of sums") {
  const Context& dist = job();
  // The group is new, so its scratch memory grows while earlier sums still use it.
  const Group group = dist.split(0, -dist.rank());
  const std::array<Stream, 2> streams;
  const std::array<std::size_t, 3> counts{10, 700, 700};
  std::list<DeviceArray<std::byte>> sums;
  for (const std::size_t count : counts)
    sums.emplace_back(dist, made_up_values<float>(sums.size(), group.rank(), count), streams[0]);
  {
    std::optional<HeldTransfers> held;
    // Between hosts these sums have more rounds than the host may queue ahead.
    if (has_nccl() && dist.node_count() == 1) held.emplace();
    for (const auto& values : sums)
      cuda::allreduce_async(group, as_values<float>(values.span()), Op::sum, streams[0])
          .wait(streams[1]);
  }
  // The last sum comes first, so that reading an earlier one does not stand in for its wait.
  for (std::size_t number = counts.size(); number-- > 0; sums.pop_back()) {
    CHECK((sums.back().read(streams[1]) ==
           reference_reduction<float>(Op::sum, number, group.size(), 0, counts.at(number))));
  }
}

TEST_CASE("a TreeSum takes the next step's leaves while a stream still waits for its total") {
  const Context& dist = job();
  constexpr std::size_t count = 900;
  const int leaves = 2 * dist.size() + 1;
  const std::array<Stream, 2> streams;
  cuda::TreeSum<float> sum(dist, leaves, count);
  std::list<DeviceArray<std::byte>> inputs;
  std::list<DeviceArray<std::byte>> totals;
  for (int step = 0; step < 2; ++step) {
    for (const int leaf : sum.my_leaves()) {
      const auto& values =
          inputs.emplace_back(dist, made_up_values<float>(step, leaf, count), streams[0]);
      sum.add(leaf, as_values<float>(values.span()), streams[0]);
    }
    const auto& total = totals.emplace_back(dist, Bytes(count * sizeof(float)), streams[0]);
    sum.finish_async(as_values<float>(total.span()), streams[0]).wait(streams[1]);
  }
  for (int step = 0; auto& total : totals)
    CHECK(
        (total.read(streams[1]) == reference_reduction<float>(Op::sum, step++, leaves, 0, count)));
}

TEST_CASE("replicas are compared on their GPUs, and a difference is described by the host") {
  const Context& dist = job();
  const Stream stream;
  Audit audit(dist);
  std::vector<float> values(5000, 1.5F);
  DeviceArray weights(dist, values, stream);
  const bool all_have_gpus =
      exact_sum(dist, std::vector<double>(dist.gpus().empty() ? 1 : 0, 1.0)) == 0;
  const int before = call_driver("mockCount", "bytes to the host");
  cuda::audit_replicated(audit, 1, "weights", weights.span(), stream);
  if (all_have_gpus) CHECK(call_driver("mockCount", "bytes to the host") - before <= 16);

  if (dist.size() == 1) return;
  if (dist.rank() == 1) values[4321] = 2;
  weights.write(values, stream);
  CHECK_THROWS_WITH(cuda::audit_replicated(audit, 2, "weights", weights.span(), stream),
                    contains("rank 1") && contains("4321"));
}

}  // namespace
}  // namespace distinit::test
