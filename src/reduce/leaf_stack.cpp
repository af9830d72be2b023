#include "reduce/leaf_stack.hpp"

#include <algorithm>
#include <bit>

#include "support/cache_line.hpp"

namespace distinit::detail {

LeafStack::LeafStack(const SumLayout& layout, int leaves, LeafSpan own, InTotals in_totals)
    : layout_(&layout),
      leaves_(leaves),
      own_leaves_(own),
      in_totals_(in_totals),
      final_subtrees_(subtrees_of(own, leaves)) {
  if (final_subtrees_.empty()) return;
  // While a subtree of n leaves is incomplete, it takes up to log2(n) entries of the stack.
  for (std::size_t depth = 0; depth < final_subtrees_.size(); ++depth) {
    const std::size_t entries = std::bit_width<unsigned>(final_subtrees_[depth].size()) - 1;
    greatest_height_ = std::max(greatest_height_, depth + entries);
  }
  last_buffer_ = in_totals == InTotals::last ? subtrees_of({own.first, own.last - 1}, leaves).size()
                                             : final_subtrees_.size() - 1;
}

std::size_t LeafStack::bytes() const {
  if (final_subtrees_.empty()) return 0;
  const bool needs_last_buffer = std::ranges::any_of(
      layout_->buckets(), [this](const auto& bucket) { return !last_fits_totals(bucket.dtype); });
  const std::size_t buffers = std::max(greatest_height_, needs_last_buffer ? last_buffer_ + 1 : 0);
  return (buffers - (in_totals_ == InTotals::first && buffers > 0 ? 1 : 0)) * buffer_bytes();
}

void LeafStack::place(Address memory, Address totals) {
  memory_ = memory;
  totals_ = totals;
  host_merge_leaf_ = -1;
  host_partials_.clear();
  for (const LeafSpan subtree : final_subtrees_) {
    const Partial start = partial_of({}, subtree, host_partials_.size());
    host_partials_.push_back(pointer_to<std::byte>(start.address));
  }
}

Merge LeafStack::merge_for(int leaf, std::size_t tensor, const void* values) const {
  const auto [dtype, elements] = layout_->forms()[tensor];
  Merge merge{dtype, Op::sum, {}, {}, elements};
  find_partials(leaf, (*layout_)[tensor], merge);
  merge.inputs.push_back({address_of(values), {leaf, leaf + 1}});
  return merge;
}

const Merge& LeafStack::host_merge_for(int leaf) {
  if (leaf != host_merge_leaf_) find_partials(leaf, {}, host_merge_);
  host_merge_leaf_ = leaf;
  return host_merge_;
}

void LeafStack::find_partials(int leaf, const SumLayout::Range& range, Merge& merge) const {
  // Find the subtree that ends with this leaf, which becomes the top of the stack.
  std::size_t depth = 0;
  LeafSpan top = first_subtree_of({own_leaves_.first, leaf + 1}, leaves_);
  for (; top.last <= leaf; ++depth) top = first_subtree_of({top.last, leaf + 1}, leaves_);

  merge.result = partial_of(range, top, depth);
  merge.inputs.clear();
  for (int first = top.first; first < leaf; first = merge.inputs.back().leaves.last)
    merge.inputs.push_back(partial_of(range, first_subtree_of({first, leaf}, leaves_), depth++));
}

Segment LeafStack::segment_of(const SumLayout::Range& range) const {
  Segment segment{
      .dtype = range.dtype, .elements = range.elements, .total = totals_ + range.total_offset};
  for (const LeafSpan subtree : final_subtrees_)
    segment.partials.push_back(partial_of(range, subtree, segment.partials.size()));
  return segment;
}

bool LeafStack::last_fits_totals(DType dtype) const {
  return in_totals_ == InTotals::last &&
         (final_subtrees_.back().size() == 1 || wide_type_of(dtype) == dtype);
}

std::size_t LeafStack::buffer_bytes() const {
  return (layout_->partial_bytes() + cache_line_bytes - 1) / cache_line_bytes * cache_line_bytes;
}

Partial LeafStack::partial_of(const SumLayout::Range& range, LeafSpan subtree,
                              std::size_t depth) const {
  // A 16-bit leaf stays narrow only if no later leaf is added to it, which would happen in place.
  const bool is_narrow = wide_type_of(range.dtype) != range.dtype && subtree.size() == 1 &&
                         std::ranges::count(final_subtrees_, subtree) > 0;
  const bool is_last = subtree.last == own_leaves_.last;
  if ((is_last && last_fits_totals(range.dtype)) || (in_totals_ == InTotals::first && depth == 0))
    return {totals_ + range.total_offset, subtree, is_narrow};

  const std::size_t buffer =
      (is_last ? last_buffer_ : depth) - (in_totals_ == InTotals::first ? 1 : 0);
  const Address bucket = memory_ + buffer * buffer_bytes() + range.bucket_offset;
  return Partial{bucket, subtree, is_narrow}.from(range.first, range.dtype);
}

}  // namespace distinit::detail
