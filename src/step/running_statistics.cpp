// Makes the running statistics of BatchNorm and InstanceNorm independent of the number of ranks.
// Each micro-batch's update is recorded and undone. At the end of the step, every rank applies all
// updates as if they had happened one after another.

#include "step/running_statistics.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <set>

#include "audit/elements.hpp"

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

/// Adds to each element of `values` the weighted differences between the records' elements and it.
template <class T>
void add_updates(std::span<std::byte> values, std::span<const std::byte* const> records,
                 std::span<const double> weights) {
  for (std::size_t index = 0; index < values.size() / sizeof(T); ++index) {
    const auto at_start = static_cast<double>(element_at<T>(values.data(), index));
    double total = at_start;
    for (std::size_t record = 0; record < records.size(); ++record) {
      const auto value = static_cast<double>(element_at<T>(records[record], index));
      // An infinity that stays the same has not changed.
      total += (value == at_start ? 0 : value - at_start) * weights[record];
    }
    T result;
    if constexpr (Summable<T>) {
      result = narrowed<T>(static_cast<Wide<T>>(total));
    } else {
      result = static_cast<T>(total);
    }
    std::memcpy(values.data() + index * sizeof(T), &result, sizeof(T));
  }
}

}  // namespace

void RunningStatistics::begin_step() {
  tensors_.clear();
  for (const NormalizationLayer& layer : table_.normalization_layers())
    tensors_.insert(tensors_.end(), {layer.mean, layer.variance, layer.batch_count});
  offsets_.assign(1, 0);
  for (const std::size_t tensor : tensors_)
    offsets_.push_back(offsets_.back() + table_[tensor].bytes);
  at_start_ = values_.read_packed(tensors_);
  records_.clear();
}

void RunningStatistics::end_micro_batch(int index, TensorIndices changed) {
  if (tensors_.empty()) return;
  const std::vector<std::byte> values = values_.read_packed(tensors_);
  const std::vector<LayerActivity> activity = model_.take_layer_activity();
  const std::vector<bool> has_changed_parameters = layers_among_changed_parameters(changed);
  std::vector<std::int64_t> calls(activity.size());
  for (std::size_t layer = 0; layer < calls.size(); ++layer) {
    const std::int64_t counted =
        batch_count(layer, values.data()) - batch_count(layer, at_start_.data());
    const bool is_overwritten = has_changed_parameters[layer] || counted < 0 ||
                                (counted > 0 && !activity[layer].is_training);
    calls[layer] = is_overwritten ? overwritten : counted + activity[layer].uncounted_calls;
  }
  const std::int64_t micro_batch = index;
  for (const std::span<const std::byte> part :
       {std::as_bytes(std::span(values)), std::as_bytes(std::span(calls)),
        std::as_bytes(std::span<const std::int64_t>(&micro_batch, 1))})
    records_.append(reinterpret_cast<const char*>(part.data()), part.size());
  if (values != at_start_) restore();
}

void RunningStatistics::restore() { values_.write_packed(tensors_, at_start_); }

void RunningStatistics::apply(std::string_view records) {
  if (records.empty()) return;
  const std::vector<NormalizationLayer>& layers = table_.normalization_layers();
  const std::size_t index_offset = at_start_.size() + layers.size() * sizeof(std::int64_t);
  std::vector<const std::byte*> in_order;
  for (std::size_t start = 0; start < records.size(); start += index_offset + sizeof(std::int64_t))
    in_order.push_back(reinterpret_cast<const std::byte*>(records.data()) + start);
  std::ranges::sort(in_order, {}, [&](const std::byte* record) {
    return element_at<std::int64_t>(record + index_offset, 0);
  });
  const auto places_at = [&](std::size_t offset) {
    std::vector<const std::byte*> places = in_order;
    for (const std::byte*& place : places) place += offset;
    return places;
  };

  std::vector<std::byte> result = at_start_;
  const auto update = [&](std::size_t position, std::span<const double> weights) {
    const StepTable::Entry& entry = table_[tensors_[position]];
    with_element_type(entry.dtype.value_or(DType::uint8), [&]<class T>(T /*type*/) {
      add_updates<T>(std::span(result).subspan(offsets_[position], entry.bytes),
                     places_at(offsets_[position]), weights);
    });
  };
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    std::vector<std::int64_t> calls;
    for (const std::byte* const place : places_at(at_start_.size()))
      calls.push_back(element_at<std::int64_t>(place, layer));
    const std::size_t mean = tensors_per_layer * layer;
    // If the layer was overwritten or never ran, it takes micro-batch 0's values.
    if (std::ranges::min(calls) == overwritten || std::ranges::max(calls) == 0) {
      std::copy_n(places_at(offsets_[mean]).front(),
                  offsets_[mean + tensors_per_layer] - offsets_[mean],
                  result.data() + offsets_[mean]);
      continue;
    }
    const std::vector<double> weights =
        weights_of(layers[layer], batch_count(layer, at_start_.data()), calls);
    update(mean, weights);
    update(mean + 1, weights);
    // The batch count grows by every micro-batch's increase in full.
    update(mean + 2, std::vector(calls.size(), 1.0));
  }
  if (result != at_start_) values_.write_packed(tensors_, result);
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

std::int64_t RunningStatistics::batch_count(std::size_t layer, const std::byte* values) const {
  const std::size_t position = tensors_per_layer * layer + 2;
  return with_element_type(
      table_[tensors_[position]].dtype.value_or(DType::uint8), [&]<class T>(T /*type*/) {
        return static_cast<std::int64_t>(element_at<T>(values + offsets_[position], 0));
      });
}

}  // namespace distinit::detail
