#include "gradients/layout.hpp"

#include <algorithm>
#include <numeric>

#include "support/cache_line.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

DType wide_type_of(const GradientForm& form) {
  return form.dtype == DType::float64 ? DType::float64 : DType::float32;
}

}  // namespace

GradientLayout::GradientLayout(std::span<const GradientForm> forms) : order_(forms.size()) {
  for (const GradientForm& form : forms) {
    const std::size_t bytes = form.elements * size_of(wide_type_of(form));
    const std::size_t lines = (bytes + cache_line_bytes - 1) / cache_line_bytes;
    slots_.push_back({.form = form, .bytes = lines * cache_line_bytes});
  }
  forget_order();
}

void GradientLayout::forget_order() {
  std::iota(order_.rbegin(), order_.rend(), 0);
  sort_by(std::vector<std::uint32_t>(size()));
}

bool GradientLayout::has_forms(std::span<const GradientForm> forms) const {
  return std::ranges::equal(slots_, forms, {}, &Slot::form);
}

void GradientLayout::sort_by(std::span<const std::uint32_t> keys) {
  std::ranges::stable_sort(order_, {}, [&](std::size_t index) {
    return std::pair(wide_type_of(slots_[index].form), keys[index]);
  });
  bytes_ = hash_ = 0;
  for (const std::size_t index : order_) {
    Slot& slot = slots_[index];
    slot.offset = std::exchange(bytes_, bytes_ + slot.bytes);
    for (const std::size_t part : {index, slot.form.elements, std::size_t(slot.form.dtype)})
      hash_ = mixed(hash_ + part + 1);
  }
}

std::vector<GradientLayout::Run> GradientLayout::runs_of(const std::vector<bool>& chosen) const {
  std::vector<Run> runs;
  for (const std::size_t index : order_) {
    if (!chosen[index]) continue;
    const Slot& slot = slots_[index];
    const DType dtype = wide_type_of(slot.form);
    if (runs.empty() || runs.back().dtype != dtype ||
        runs.back().offset + runs.back().bytes != slot.offset)
      runs.push_back({dtype, slot.offset, 0});
    runs.back().bytes += slot.bytes;
  }
  return runs;
}

Task sum_runs(Reducer& reducer, std::span<const GradientLayout::Run> runs,
              std::span<const std::byte* const> partials, std::byte* totals,
              const Reducer::Supply* supply) {
  for (const GradientLayout::Run& run : runs) {
    const std::size_t element_bytes = size_of(run.dtype);
    co_await reducer.run(Reduction(run.dtype, Op::sum), partials, run.offset / element_bytes,
                         totals + run.offset, run.bytes / element_bytes, supply);
  }
}

}  // namespace distinit::detail
