// Makes the running statistics of BatchNorm and InstanceNorm independent of the number of ranks.
// Each micro-batch's update is recorded and undone. At the end of the step, every rank applies all
// updates as if they had happened one after another.

#include "step/running_statistics.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "audit/elements.hpp"
#include "device/plan_runner.hpp"

namespace distinit::detail {
namespace {

/// A record has this instead of a count of calls if the program wrote the statistics itself.
constexpr std::int64_t overwritten = -1;
/// Each layer has a mean, a variance and a batch count, in this order.
constexpr std::size_t tensors_per_layer = 3;

/// Returns the path of a tensor's layer, such as "a.b" for "a.b.weight".
std::string_view owner_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : name.substr(0, dot);
}

/// Adds the layer of a tensor, and all layers above it.
void add_owners(std::string_view name, std::set<std::string_view>& layers) {
  do {
    name = owner_of(name);
    layers.insert(name);
  } while (!name.empty());
}

/// Returns the share of each micro-batch's update that remains after the later micro-batches.
/// `calls` says how often each micro-batch called the layer. `batches` is the layer's earlier batch
/// count.
std::vector<double> weights_of(const NormalizationLayer& layer, std::int64_t batches,
                               std::span<const std::int64_t> calls) {
  std::vector<double> weights(calls.size());
  const std::int64_t all_calls = std::accumulate(calls.begin(), calls.end(), std::int64_t{0});
  double weight = 1;
  for (std::size_t record = calls.size(); record-- > 0;) {
    if (layer.momentum) {
      weights[record] = weight;
      for (std::int64_t call = 0; call < calls[record]; ++call) weight *= 1 - *layer.momentum;
    } else {
      weights[record] = static_cast<double>(batches + calls[record]) /
                        static_cast<double>(std::max<std::int64_t>(batches + all_calls, 1));
    }
  }
  return weights;
}

}  // namespace

void RunningStatistics::begin_step() {
  const std::vector<NormalizationLayer>& layers = table_.normalization_layers();
  if (std::exchange(packed_generation_, table_.generation()) != table_.generation()) {
    std::vector<std::size_t> all;
    std::vector<std::size_t> counts;
    for (const NormalizationLayer& layer : layers) {
      all.insert(all.end(), {layer.mean, layer.variance, layer.batch_count});
      counts.push_back(layer.batch_count);
    }
    statistics_ = PackedTensors(table_, all);
    counts_ = PackedTensors(table_, counts);
  }
  turns_.clear();
  if (layers.empty()) return;

  const std::size_t own = dealing_.own_micro_batches().size();
  const std::size_t all = dealing_.micro_batches();
  values_.reserve(at_start_, statistics_.bytes, Residence::gpu);
  const bool is_new = values_.reserve(own_records_, own * statistics_.bytes, Residence::gpu);
  // The padding between the tensors travels in the report too.
  if (is_new && !values_.uses_gpu()) std::memset(own_records_.memory.get(), 0, own_records_.bytes);
  if (dealing_.ranks() > 1) values_.reserve(all_records_, all * statistics_.bytes, Residence::gpu);
  values_.reserve(recorded_counts_, (own + 1) * counts_.bytes, Residence::pinned);
  if (values_.uses_gpu()) {
    const std::size_t term_bytes = (layers.size() + 1) * all * sizeof(device::UpdateTerm);
    values_.reserve(pinned_terms_, term_bytes, Residence::pinned);
    values_.reserve(terms_on_gpu_, term_bytes, Residence::gpu);
  }
  values_.read(statistics_.tensors, statistics_.places_from(at_start_.at(0)));
  values_.read(counts_.tensors, counts_.places_from(recorded_counts_.at(0)));
}

void RunningStatistics::end_micro_batch(int index) {
  if (statistics_.tensors.empty()) return;
  const std::size_t turn = turns_.size();
  values_.read(statistics_.tensors,
               statistics_.places_from(own_records_.at(turn * statistics_.bytes)));
  values_.read(counts_.tensors,
               counts_.places_from(recorded_counts_.at((turn + 1) * counts_.bytes)));
  turns_.push_back({index, model_.take_layer_activity()});
  restore();
}

void RunningStatistics::end_micro_batches(std::span<const std::vector<std::size_t>> changed,
                                          StepReport& report) {
  values_.wait();
  for (std::size_t turn = 0; turn < turns_.size(); ++turn) {
    const auto& [micro_batch, activity] = turns_[turn];
    const std::vector<bool> has_changed_parameters = layers_among_changed_parameters(changed[turn]);
    report.layer_calls.push_back(micro_batch);
    for (std::size_t layer = 0; layer < activity.size(); ++layer) {
      const std::int64_t counted = batch_count(layer, turn + 1) - batch_count(layer, /*turns=*/0);
      const bool is_overwritten = has_changed_parameters[layer] || counted < 0 ||
                                  (counted > 0 && !activity[layer].is_training);
      report.layer_calls.push_back(is_overwritten ? overwritten
                                                  : counted + activity[layer].uncounted_calls);
    }
  }
  if (turns_.empty() || values_.uses_gpu()) return;
  report.running_statistics.assign(static_cast<const char*>(own_records_.memory.get()),
                                   turns_.size() * statistics_.bytes);
}

void RunningStatistics::restore() {
  values_.write(statistics_.tensors, statistics_.places_from(at_start_.at(0)));
}

void RunningStatistics::apply(std::span<const StepReport> reports, const Group* gpu_group) {
  const std::vector<Record> records = records_in(reports);
  if (records.empty()) return;
  const ValueBuffer& recorded = gather_values(reports, gpu_group);
  const std::vector<NormalizationLayer>& layers = table_.normalization_layers();
  std::vector<ValuePlace> results = statistics_.places_from(at_start_.at(0));
  std::vector<PlannedUpdate> updates;
  // The first terms serve all batch counts, which grow by every micro-batch's increase in full.
  std::vector<device::UpdateTerm> terms;
  terms.reserve((layers.size() + 1) * records.size());
  for (const Record& record : records) terms.push_back({record.offset, 1.0});

  std::vector<std::int64_t> calls(records.size());
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    std::ranges::transform(records, calls.begin(),
                           [layer](const Record& record) { return record.calls[layer]; });
    const std::size_t mean = tensors_per_layer * layer;
    // If the layer was overwritten or never ran, it takes micro-batch 0's values.
    if (std::ranges::min(calls) == overwritten || std::ranges::max(calls) == 0) {
      for (std::size_t position = mean; position < mean + tensors_per_layer; ++position)
        results[position] = recorded.at(records.front().offset + statistics_.offsets[position]);
      continue;
    }
    updates.insert(updates.end(), {{mean, terms.size()}, {mean + 1, terms.size()}, {mean + 2, 0}});
    const std::vector<double> weights =
        weights_of(layers[layer], batch_count(layer, /*turns=*/0), calls);
    for (std::size_t number = 0; number < records.size(); ++number)
      terms.push_back({records[number].offset, weights[number]});
  }
  run_updates(updates, terms, records.size(), recorded.address());
  values_.write(statistics_.tensors, results);
}

/// Returns the records in the order of their micro-batches.
std::vector<RunningStatistics::Record> RunningStatistics::records_in(
    std::span<const StepReport> reports) const {
  const std::size_t layers = table_.normalization_layers().size();
  std::vector<Record> records;
  for (const StepReport& report : reports) {
    for (std::span rest = report.layer_calls; !rest.empty(); rest = rest.subspan(1 + layers))
      records.push_back(
          {rest.front(), records.size() * statistics_.bytes, rest.subspan(1, layers)});
  }
  std::ranges::sort(records, {}, &Record::micro_batch);
  return records;
}

const ValueBuffer& RunningStatistics::gather_values(std::span<const StepReport> reports,
                                                    const Group* gpu_group) {
  if (reports.size() == 1) return own_records_;
  std::vector<std::size_t> sizes;
  sizes.reserve(reports.size());
  for (const StepReport& report : reports) {
    const std::size_t turns =
        report.layer_calls.size() / (1 + table_.normalization_layers().size());
    sizes.push_back(turns * statistics_.bytes);
  }
  if (gpu_group == nullptr) {
    std::byte* next = all_records_.at(0).data;
    for (const StepReport& report : reports)
      next = std::ranges::copy(std::as_bytes(std::span(report.running_statistics)), next).out;
    return all_records_;
  }
  values_.on_gpu([&](device::Driver& /*driver*/, device::Stream stream) {
    device::run_on_stream(*gpu_group, {.kind = "the exchange of running statistics"},
                          device::plan_allgather(gpu_group->rank(), own_records_.address(), sizes,
                                                 all_records_.address()),
                          stream);
  });
  return all_records_;
}

void RunningStatistics::run_updates(std::span<const PlannedUpdate> planned,
                                    std::span<const device::UpdateTerm> terms,
                                    std::size_t term_count, Address recorded) {
  const Address first_term =
      values_.uses_gpu() ? terms_on_gpu_.address() : address_of(terms.data());
  std::map<DType, std::vector<device::Update>> by_type;
  for (const auto [position, first] : planned) {
    const StepTable::Entry& entry = table_[statistics_.tensors[position]];
    const DType dtype = entry.dtype.value_or(DType::uint8);
    by_type[dtype].push_back({.values = at_start_.address() + statistics_.offsets[position],
                              .recorded = recorded + statistics_.offsets[position],
                              .terms = first_term + first * sizeof(device::UpdateTerm),
                              .term_count = term_count,
                              .elements = entry.bytes / size_of(dtype)});
  }
  if (values_.uses_gpu()) {
    std::ranges::copy(std::as_bytes(terms), pinned_terms_.at(0).data);
    values_.on_gpu([&](device::Driver& driver, device::Stream stream) {
      driver.copy(first_term, pinned_terms_.address(), terms.size_bytes(), stream);
      for (const auto& [dtype, updates] : by_type) launch(driver, dtype, updates, stream);
    });
    return;
  }
  for (const auto& typed : by_type) {
    with_element_type(typed.first, [&]<class T>(T /*type*/) {
      for (const device::Update& update : typed.second) {
        for (std::size_t index = 0; index < update.elements; ++index)
          device::update_element<T>(update, index);
      }
    });
  }
}

/// Returns, for each layer, whether one of its parameters has changed. For a layer without
/// parameters, the nearest enclosing module that has some decides.
std::vector<bool> RunningStatistics::layers_among_changed_parameters(TensorIndices changed) const {
  const std::vector<NormalizationLayer>& layers = table_.normalization_layers();
  std::vector<bool> has_changed(layers.size());
  std::set<std::string_view> with_changed;
  for (const std::size_t index : changed) {
    if (table_[index].is_parameter) add_owners(table_[index].name, with_changed);
  }
  if (with_changed.empty()) return has_changed;

  std::set<std::string_view> with_parameters;
  for (const StepTable::Entry& entry : table_.entries()) {
    if (entry.is_parameter) add_owners(entry.name, with_parameters);
  }
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    std::string_view path = owner_of(table_[layers[layer].mean].name);
    while (!with_parameters.contains(path)) path = owner_of(path);
    has_changed[layer] = with_changed.contains(path);
  }
  return has_changed;
}

std::int64_t RunningStatistics::batch_count(std::size_t layer, std::size_t turns) const {
  const std::byte* const count =
      recorded_counts_.at(turns * counts_.bytes + counts_.offsets[layer]).data;
  return with_element_type(
      table_[counts_.tensors[layer]].dtype.value_or(DType::uint8),
      [&]<class T>(T /*type*/) { return static_cast<std::int64_t>(element_at<T>(count, 0)); });
}

}  // namespace distinit::detail
