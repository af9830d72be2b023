// Each rank of a data-parallel job holds a replica of the model. This file finds the tensor in
// which replicas differ, and copies rank 0's values of the tensors that micro-batches have written.

#include "step/replicas.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/collectives.hpp>
#include <distinit/detail/strict.hpp>
#include <distinit/sum.hpp>
#include <unordered_map>

#include "collective/job.hpp"
#include "device/plan_runner.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using TableEntry = StepTable::Entry;

/// The hashes by which ranks compare one tensor: of its name, of its type and shape, and of its
/// values.
struct TensorSummary {
  std::uint64_t key = 0;
  std::uint64_t form = 0;
  std::uint64_t values = 0;
  /// Flags for summed, trainable and running statistic. All ranks must have a tensor with any of
  /// these flags, because the step's messages have a part for it.
  std::uint64_t role = 0;
};

std::vector<TensorSummary> summaries_of(const StepTable& table,
                                        std::span<const std::uint64_t> value_hashes) {
  std::vector<TensorSummary> summaries;
  summaries.reserve(table.size());
  for (const TableEntry& entry : table.entries()) {
    const unsigned role = (entry.is_summed ? 1U : 0U) | (entry.is_trainable ? 2U : 0U) |
                          (entry.is_running_statistic ? 4U : 0U);
    summaries.push_back({entry.key, entry.form_hash, value_hashes[summaries.size()], role});
  }
  return summaries;
}

/// Collective. Throws on all ranks unless they sum the same parameters in the same order.
void require_same_roles(const Group& group, const StepTable& table,
                        std::span<const TensorSummary> summaries, std::int64_t step) {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < summaries.size(); ++index) {
    if (summaries[index].role != 0) indices.push_back(index);
  }
  std::vector<std::uint64_t> own(indices.size());
  std::ranges::transform(indices, own.begin(), [&](std::size_t index) {
    return mixed(mixed(summaries[index].key + summaries[index].role) + summaries[index].form);
  });
  // Only rank 0 contributes, so this is a broadcast whose length the others need not know.
  const std::vector reference =
      allgather(group, std::span(own).first(group.rank() == 0 ? own.size() : 0), "modules");
  std::size_t first = SIZE_MAX;
  if (own != reference) first = std::ranges::mismatch(own, reference).in1 - own.begin();
  allreduce(group, std::span(&first, 1), Op::min, "modules");
  if (first == SIZE_MAX) return;

  std::string own_entry = "there is no further trained parameter";
  if (first < indices.size()) {
    const TableEntry& entry = table[indices[first]];
    own_entry = fmt::format("{} is {} and {}", entry.title(), entry.form(),
                            entry.is_trainable ? "requires a gradient" : "frozen");
  }
  channel_of(group).fail_with_list(
      ErrorKind::mismatch,
      fmt::format("the ranks' modules differ at step {}; make each change on all ranks", step),
      own_entry);
}

}  // namespace

std::uint64_t replica_hash(const StepTable& table, std::span<const std::uint64_t> value_hashes) {
  std::uint64_t hash = 0;
  for (const TensorSummary& summary : summaries_of(table, value_hashes)) {
    for (const std::uint64_t part : {summary.key, summary.form, summary.values, summary.role})
      hash = mixed(hash + part + 1);
  }
  return hash;
}

void compare_replicas(const Group& group, const StepTable& table,
                      std::span<const std::uint64_t> value_hashes, std::int64_t step) {
  const std::vector<TensorSummary> own = summaries_of(table, value_hashes);
  require_same_roles(group, table, own, step);

  std::unordered_map<std::uint64_t, TensorSummary> reference;
  for (const TensorSummary& summary :
       allgather(group, std::span(own).first(group.rank() == 0 ? own.size() : 0), "modules"))
    reference[summary.key] = summary;
  const auto differing = std::ranges::find_if(own, [&](const TensorSummary& summary) {
    const auto theirs = reference.find(summary.key);
    return theirs != reference.end() && theirs->second.form == summary.form &&
           theirs->second.values != summary.values;
  });
  const std::string differences = channel_of(group).list_by_rank(
      differing == own.end()
          ? ""
          : fmt::format("{} differs from rank {}'s", table[differing - own.begin()].title(),
                        channel_of(group).host_map().job_rank(0)));
  if (differences.empty()) return;
  refuse_if_strict(
      group, "replicas",
      fmt::format("the ranks hold different values at step {}. Call broadcast_parameters after "
                  "making or changing the module, and update it between steps, alike on all "
                  "ranks\n  {}",
                  step, differences),
      FoundBy::all_ranks, ErrorKind::divergence);
}

void refuse_different_hardware(const Group& group, const std::string& own_hardware) {
  refuse_if_strict(
      group, "hardware",
      fmt::format("the ranks differ in thread count or hardware, so the bits would depend on which "
                  "rank computes a micro-batch. Give all ranks one thread count and one kind of "
                  "GPU. For CPUs of several kinds, set the option portable\n  {}",
                  channel_of(group).list_by_rank(own_hardware)),
      FoundBy::all_ranks, ErrorKind::mismatch);
}

void copy_from_rank_zero(const Group& group, const Group* gpu_group, const StepTable& table,
                         TensorValues& values, TensorHashes& hashes,
                         std::span<const std::uint64_t> keys) {
  if (group.size() == 1 || keys.empty()) return;
  std::unordered_map<std::uint64_t, std::size_t> index_of;
  for (std::size_t index = 0; index < table.size(); ++index) index_of[table[index].key] = index;
  // A tensor that micro-batch 0 has removed is gone on all ranks.
  std::vector<std::size_t> tensors;
  for (const std::uint64_t key : keys) {
    if (const auto found = index_of.find(key); found != index_of.end())
      tensors.push_back(found->second);
  }

  values.hash(tensors, hashes);
  // One maximum gives both the largest hash and, through the complement, the smallest. They are
  // equal only if all ranks have the same hash.
  std::vector<std::uint64_t> extremes;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    const std::uint64_t hash = values.hash_at(hashes, position);
    extremes.insert(extremes.end(), {hash, ~hash});
  }
  allreduce(group, extremes, Op::max, "tensors that micro-batches wrote");
  std::vector<std::size_t> differing;
  constexpr std::size_t most_names = 3;
  std::string label = "what micro-batch 0 wrote to";
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    if (extremes[2 * position] == ~extremes[2 * position + 1]) continue;
    differing.push_back(tensors[position]);
    if (differing.size() <= most_names) label += " " + in_quotes(table[tensors[position]].name);
  }
  if (differing.empty()) return;

  const PackedTensors packed(table, differing);
  ValueBuffer buffer;
  values.reserve(buffer, packed.bytes, Residence::gpu);
  const std::vector<ValuePlace> places = packed.places_from(buffer.at(0));
  if (gpu_group == nullptr) std::fill_n(buffer.at(0).data, buffer.bytes, std::byte{0});
  if (group.rank() == 0) values.read(differing, places);
  if (gpu_group == nullptr) {
    broadcast(group, std::span(buffer.at(0).data, buffer.bytes), /*root=*/0, label);
  } else if (buffer.bytes > 0) {
    const device::Move move{device::Move::Kind::broadcast, buffer.address(), buffer.address(),
                            buffer.bytes};
    values.on_gpu([&](device::Driver& /*driver*/, device::Stream stream) {
      device::run_on_stream(*gpu_group,
                            {.kind = "broadcast", .label = label, .elements = buffer.bytes},
                            {device::Round{{move}, {}}}, stream);
    });
  }
  if (group.rank() != 0) values.write(differing, places);
}

}  // namespace distinit::detail
