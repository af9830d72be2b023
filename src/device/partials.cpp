#include "device/partials.hpp"

#include <algorithm>
#include <map>

#include "device/gpu.hpp"

namespace distinit::detail::device {
namespace {

/// Each tensor starts on at least 256 bytes, as one of its own does. Some kernels round differently
/// at other addresses.
std::size_t padded(std::size_t elements) { return (elements + 127) / 128 * 128; }

std::size_t wide_bytes(DType dtype) { return Partial{.is_narrow = false}.element_bytes(dtype); }

}  // namespace

Buckets::Buckets(std::span<const GradientForm> forms, std::span<const std::size_t> order,
                 std::size_t bucket_bytes)
    : slots_(forms.size()) {
  // A bucket is ready when its last tensor is, so they are kept by that one's place in the order.
  std::map<std::size_t, Bucket> by_last;
  std::map<DType, std::size_t> open;
  for (std::size_t place = 0; place < order.size(); ++place) {
    const auto [dtype, elements] = forms[order[place]];
    const auto earlier = open.extract(dtype);
    Bucket bucket = earlier ? std::move(by_last.extract(earlier.mapped()).mapped()) : Bucket{dtype};
    slots_[order[place]] = {0, padded(bucket.elements), elements};
    bucket.elements = padded(bucket.elements) + elements;
    bucket.tensors.push_back(order[place]);
    if (bucket.elements * size_of(dtype) < bucket_bytes) open[dtype] = place;
    by_last.emplace(place, std::move(bucket));
  }
  for (auto& [place, bucket] : by_last) {
    for (const std::size_t tensor : bucket.tensors) slots_[tensor].bucket = buckets_.size();
    bucket.partial_offset = partial_bytes_;
    bucket.total_offset = total_bytes_;
    partial_bytes_ += padded(bucket.elements) * wide_bytes(bucket.dtype);
    total_bytes_ += padded(bucket.elements) * size_of(bucket.dtype);
    buckets_.push_back(std::move(bucket));
  }
}

std::size_t Buckets::total_offset(std::size_t tensor) const {
  const Bucket& bucket = buckets_[slots_[tensor].bucket];
  return bucket.total_offset + slots_[tensor].first * size_of(bucket.dtype);
}

DevicePartials::DevicePartials(int leaves, LeafSpan own, bool spares_earlier)
    : leaves_(leaves),
      own_(own),
      spares_earlier_(spares_earlier),
      final_(subtrees_of(own, leaves)) {
  if (final_.empty()) return;
  std::vector<LeafSpan> stack;
  for (int leaf = own.first; leaf + 1 < own.last; ++leaf) {
    push_subtree(stack, {leaf, leaf + 1}, leaves);
    deepest_ = std::max(deepest_, stack.size());
  }
  last_depth_ = spares_earlier ? stack.size() : final_.size() - 1;
}

std::size_t DevicePartials::bytes_for(const Buckets& buckets) const {
  if (final_.empty()) return 0;
  const bool has_own_last = !std::ranges::all_of(
      buckets.all(), [&](const Buckets::Bucket& bucket) { return ends_in_totals(bucket.dtype); });
  return std::max(deepest_, has_own_last ? last_depth_ + 1 : 0) * buckets.partial_bytes();
}

void DevicePartials::place(const Buckets& buckets, Address memory, Address totals) {
  buckets_ = &buckets;
  memory_ = memory;
  totals_ = totals;
}

std::vector<Merge> DevicePartials::merges_of(int leaf, std::span<const std::size_t> tensors,
                                             std::span<const void* const> values) const {
  const std::vector<LeafSpan> before = subtrees_before(leaf);
  const std::vector<LeafSpan> after = subtrees_before(leaf + 1);
  const std::size_t top = after.size() - 1;
  std::vector<Merge> merges;
  for (const std::size_t tensor : tensors) {
    const auto [bucket, first, elements] = buckets_->slot(tensor);
    const DType dtype = buckets_->all()[bucket].dtype;
    Merge merge{
        dtype, Op::sum, {}, partial_of(bucket, after.back(), top).from(first, dtype), elements};
    for (std::size_t depth = top; depth < before.size(); ++depth)
      merge.inputs.push_back(partial_of(bucket, before[depth], depth).from(first, dtype));
    merge.inputs.push_back({address_of(values[tensor]), {leaf, leaf + 1}});
    merges.push_back(std::move(merge));
  }
  return merges;
}

Segment DevicePartials::segment_of(std::size_t bucket) const {
  const Buckets::Bucket& whole = buckets_->all()[bucket];
  Segment segment{
      .dtype = whole.dtype, .elements = whole.elements, .total = totals_ + whole.total_offset};
  for (const LeafSpan subtree : final_)
    segment.partials.push_back(partial_of(bucket, subtree, segment.partials.size()));
  return segment;
}

std::vector<LeafSpan> DevicePartials::subtrees_before(int leaf) const {
  return subtrees_of({own_.first, leaf}, leaves_);
}

bool DevicePartials::ends_in_totals(DType dtype) const {
  return spares_earlier_ && (final_.back().size() == 1 || wide_bytes(dtype) == size_of(dtype));
}

Partial DevicePartials::partial_of(std::size_t bucket, LeafSpan subtree, std::size_t depth) const {
  const Buckets::Bucket& whole = buckets_->all()[bucket];
  // A leaf that a later one is added to is widened at once, since that happens in place.
  const bool is_narrow = subtree.size() == 1 && std::ranges::count(final_, subtree) > 0;
  if (subtree.last == own_.last) {
    if (ends_in_totals(whole.dtype)) return {totals_ + whole.total_offset, subtree, is_narrow};
    depth = last_depth_;
  }
  return {memory_ + depth * buckets_->partial_bytes() + whole.partial_offset, subtree, is_narrow};
}

}  // namespace distinit::detail::device
