#include "step/running_statistics.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "audit/elements.hpp"

namespace distinit::detail {
namespace {

/// How much of each micro-batch's update is left once the later micro-batches have run.
/// `calls` says how often each one called the layer, which had seen `batches` batches before.
std::vector<double> weights_of(const NormalizationLayer& layer, std::int64_t batches,
                               std::span<const std::int64_t> calls) {
  std::vector<double> weights(calls.size());
  const std::int64_t all_calls = std::accumulate(calls.begin(), calls.end(), std::int64_t{0});
  if (std::ranges::count(calls, 0) == std::ssize(calls)) {
    // The layer has not run in training mode, so any change is a write like that to other buffers.
    weights.front() = 1;
    return weights;
  }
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

/// Adds to each of `values` the weighted changes that the records show at the same place.
template <class T>
void add_updates(std::span<std::byte> values, std::span<const std::byte* const> records,
                 std::span<const double> weights) {
  for (std::size_t index = 0; index < values.size() / sizeof(T); ++index) {
    const auto first = static_cast<double>(element_at<T>(values.data(), index));
    double total = first;
    for (std::size_t record = 0; record < records.size(); ++record) {
      const auto value = static_cast<double>(element_at<T>(records[record], index));
      // An infinity that stays the same has not changed.
      total += (value == first ? 0 : value - first) * weights[record];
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
  at_start_ = values_.read_packed(tensors_);
  records_.clear();
}

void RunningStatistics::end_micro_batch() {
  if (tensors_.empty()) return;
  const std::vector<std::byte> values = values_.read_packed(tensors_);
  const std::vector<std::int64_t> calls = model_.take_uncounted_calls();
  for (const std::span part : {std::as_bytes(std::span(values)), std::as_bytes(std::span(calls))})
    records_.append(reinterpret_cast<const char*>(part.data()), part.size());
  if (values != at_start_) restore();
}

void RunningStatistics::restore() { values_.write_packed(tensors_, at_start_); }

void RunningStatistics::apply(std::string_view records) {
  if (records.empty()) return;
  const std::vector<NormalizationLayer>& layers = table_.normalization_layers();
  const std::size_t record_bytes = at_start_.size() + layers.size() * sizeof(std::int64_t);
  const auto places_at = [&](std::size_t offset) {
    std::vector<const std::byte*> places;
    for (std::size_t start = 0; start < records.size(); start += record_bytes)
      places.push_back(reinterpret_cast<const std::byte*>(records.data()) + start + offset);
    return places;
  };

  std::vector<std::byte> result = at_start_;
  std::size_t offset = 0;
  const auto update_next = [&](std::size_t tensor, std::span<const double> weights) {
    const std::span values = std::span(result).subspan(offset, table_[tensor].bytes);
    with_element_type(table_[tensor].dtype.value_or(DType::uint8), [&]<class T>(T /*type*/) {
      add_updates<T>(values, places_at(offset), weights);
    });
    offset += values.size();
  };
  const std::vector<const std::byte*> uncounted = places_at(at_start_.size());
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const NormalizationLayer& layer = layers[index];
    const auto count_at = [&](const std::byte* place) {
      return with_element_type(
          table_[layer.batch_count].dtype.value_or(DType::uint8),
          [&]<class T>(T /*type*/) { return static_cast<std::int64_t>(element_at<T>(place, 0)); });
    };
    const std::size_t count_offset =
        offset + table_[layer.mean].bytes + table_[layer.variance].bytes;
    const std::int64_t batches = count_at(at_start_.data() + count_offset);
    std::vector<std::int64_t> calls;
    for (const std::byte* const place : places_at(count_offset)) {
      calls.push_back(count_at(place) - batches +
                      element_at<std::int64_t>(uncounted[calls.size()], index));
    }
    const std::vector<double> weights = weights_of(layer, batches, calls);
    update_next(layer.mean, weights);
    update_next(layer.variance, weights);
    update_next(layer.batch_count, std::vector(calls.size(), 1.0));
  }
  if (result != at_start_) values_.write_packed(tensors_, result);
}

}  // namespace distinit::detail
