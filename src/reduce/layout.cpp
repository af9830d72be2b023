#include "reduce/layout.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "reduce/arithmetic.hpp"
#include "support/mix.hpp"

namespace distinit::detail {

SumLayout::SumLayout(std::span<const GradientForm> forms, Packing packing)
    : forms_(forms.begin(), forms.end()),
      packing_(packing),
      ready_order_(forms.size()),
      tensors_(forms.size()) {
  std::iota(ready_order_.begin(), ready_order_.end(), 0);
  lay_out();
}

void SumLayout::use_reverse_order() {
  std::iota(ready_order_.rbegin(), ready_order_.rend(), 0);
  lay_out();
  // With equal keys, this only moves the tensors of float64 to the end.
  sort_by(std::vector<std::uint32_t>(size()));
}

void SumLayout::sort_by(std::span<const std::uint32_t> keys) {
  const auto key_of = [&](std::size_t tensor) {
    return std::pair(forms_[tensor].dtype == DType::float64, keys[tensor]);
  };
  if (std::ranges::is_sorted(ready_order_, {}, key_of)) return;
  std::ranges::stable_sort(ready_order_, {}, key_of);
  lay_out();
}

void SumLayout::lay_out() {
  struct Bucket {
    DType dtype;
    std::size_t elements = 0;
    std::vector<std::size_t> tensors{};
  };
  std::vector<Bucket> buckets;
  hash_ = 0;
  for (const std::size_t tensor : ready_order_) {
    const GradientForm& form = forms_[tensor];
    const DType dtype = packing_.widens ? wide_type_of(form.dtype) : form.dtype;
    const auto open = std::ranges::find_if(buckets, [&](const Bucket& bucket) {
      return bucket.dtype == dtype && bucket.elements * size_of(dtype) < packing_.bucket_bytes;
    });
    if (open == buckets.end()) {
      buckets.push_back({dtype});
    } else {
      // A bucket is ready only when its last tensor is, so it moves behind all others.
      std::rotate(open, open + 1, buckets.end());
    }
    Bucket& bucket = buckets.back();
    tensors_[tensor] = {
        .dtype = dtype, .first = padded(bucket.elements), .elements = form.elements};
    bucket.elements = padded(bucket.elements) + form.elements;
    bucket.tensors.push_back(tensor);
    for (const std::size_t part : {tensor, form.elements, std::size_t(form.dtype)})
      hash_ = mixed(hash_ + part + 1);
  }

  memory_order_.clear();
  buckets_.clear();
  bucket_ends_.clear();
  partial_bytes_ = total_bytes_ = 0;
  for (const auto& [dtype, elements, tensors] : buckets) {
    for (const std::size_t tensor : tensors) {
      tensors_[tensor].bucket_offset = partial_bytes_;
      tensors_[tensor].total_offset = total_bytes_ + tensors_[tensor].first * size_of(dtype);
      memory_order_.push_back(tensor);
    }
    buckets_.push_back({.dtype = dtype,
                        .bucket_offset = partial_bytes_,
                        .total_offset = total_bytes_,
                        .first = 0,
                        .elements = elements});
    bucket_ends_.push_back(memory_order_.size());
    partial_bytes_ += padded(elements) * size_of(wide_type_of(dtype));
    total_bytes_ += padded(elements) * size_of(dtype);
  }
}

std::vector<SumLayout::Range> SumLayout::ranges_of(const std::vector<bool>& is_chosen) const {
  std::vector<Range> ranges;
  bool follows_chosen = false;
  for (const std::size_t tensor : memory_order_) {
    const Range& next = tensors_[tensor];
    const bool is_neighbour = std::exchange(follows_chosen, is_chosen[tensor]) && next.first > 0;
    if (!is_chosen[tensor]) continue;
    if (is_neighbour) {
      ranges.back().elements = next.first + next.elements - ranges.back().first;
    } else {
      ranges.push_back(next);
    }
  }
  return ranges;
}

}  // namespace distinit::detail
