// Compares replicas by a hash that each GPU computes. That hash is never stored, and it cannot say
// which element differs. So a trace, a difference and the first NaN all need the host's audit.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <distinit/detail/gpu_audit.hpp>

#include "audit/hasher.hpp"
#include "audit/job_audit.hpp"
#include "audit/tensor_list.hpp"
#include "collective/job.hpp"
#include "device/gpu.hpp"
#include "device/launches.hpp"
#include "support/fork.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

struct TensorsHash {
  std::uint64_t hash = 0;
  bool has_non_finite = false;
};

/// Hashes the names, types, shapes and bits. It waits for `stream`. Throws if a tensor is on
/// another GPU.
TensorsHash hash_where_they_are(const device::OwnGpu& gpu, std::span<const TensorView> tensors,
                                bool searches, device::Stream stream) {
  const device::DeviceGuard current(gpu.dist());
  // Each tensor has a hash, and the last number says whether any has a NaN or an infinity.
  std::vector<std::uint64_t> results(tensors.size() + 1);
  const device::Memory memory(gpu, results.size() * sizeof(std::uint64_t));
  const auto result_at = [&](std::size_t index) {
    return memory.address() + index * sizeof(std::uint64_t);
  };

  std::vector<device::Hashed> on_gpu;
  std::vector<TensorView> on_host;
  Hasher forms;
  for (const TensorView& tensor : tensors) {
    const Address values = address_of(tensor.data.data());
    if (tensor.data.empty() || gpu.driver().place_of(values).is_pageable) {
      on_host.push_back(tensor);
      continue;
    }
    gpu.require_accessible(tensor.data.data(), tensor.data.size(), "a tensor");
    on_gpu.push_back({values, tensor.data.size(), result_at(on_gpu.size()),
                      searches ? tensor.dtype : DType::uint8});
    forms.add(
        fmt::format("{} {} {};", tensor.name, name_of(tensor.dtype), fmt::join(tensor.shape, " ")));
  }
  gpu.driver().zero(memory.address(), memory.bytes(), stream);
  launch(gpu.driver(), on_gpu, /*subtracts=*/false, stream, result_at(tensors.size()));
  gpu.driver().copy(address_of(results.data()), memory.address(), memory.bytes(), stream);
  gpu.driver().synchronize(stream);

  const std::vector<Record> records =
      records_of(/*step=*/0, "", on_host, {.fingerprint = true, .statistics = searches});
  forms.add(std::as_bytes(std::span(results).first(on_gpu.size())));
  const auto has_non_finite = [](const Record& record) { return record.statistics.non_finite > 0; };
  return {mixed(forms.result().low) + fingerprint_of_list(records).low,
          results.back() != 0 || std::ranges::any_of(records, has_non_finite)};
}

}  // namespace

bool audit_on_gpus(const Group& group, std::int64_t step, std::string_view name,
                   std::span<const TensorView> tensors, void* stream) {
  const Context dist(group.job());
  if (is_child_process() || dist.options().trace || !problem_with(name, tensors).empty() ||
      !device::gpu_fallback_reason(dist).empty())
    return false;

  // The group's first rank looks for NaNs, since the others are about to prove that they hold the
  // same.
  const bool searches = group.rank() == 0 && !has_warned_of_non_finite(dist);
  TensorsHash own;
  const device::Failure failure = device::failure_of(
      [&] { own = hash_where_they_are(device::OwnGpu::of(dist), tensors, searches, stream); });
  if (!failure.message.empty()) return false;

  // After the bitwise or, a bit is set in the first two words exactly if two ranks differ in it.
  std::array<std::uint64_t, 3> bits{own.hash, ~own.hash, own.has_non_finite ? 1U : 0U};
  const std::string arguments = fmt::format("at step {}, on GPUs", step);
  Channel& channel = channel_of(group);
  const auto collective = channel.enter(
      {.kind = "Audit::replicated", .label = name, .arguments = arguments, .is_optional = true},
      std::as_writable_bytes(std::span(bits)), combine_or);
  return !channel.has_dropped_call() && (bits[0] & bits[1]) == 0 && bits[2] == 0;
}

}  // namespace distinit::detail
