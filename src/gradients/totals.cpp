#include "gradients/totals.hpp"

#include <algorithm>

namespace distinit::detail {
namespace {

/// An empty tensor needs an address too.
std::byte* room_in(Buffer& buffer, std::size_t bytes) {
  return buffer.room_for<std::byte>(std::max<std::size_t>(bytes, 1));
}

}  // namespace

void GradientTotals::begin(const GradientLayout& layout) {
  are_kept_ |= wide_.use_count() > 1;
  if (wide_.use_count() != 1) wide_ = std::make_shared<Buffer>();
  data_ = room_in(*wide_, layout.bytes());
}

std::vector<std::shared_ptr<void>> GradientTotals::lend(const GradientLayout& layout) {
  std::vector<std::shared_ptr<void>> totals;
  for (std::size_t index = 0; index < layout.size(); ++index) {
    const auto [dtype, elements] = layout[index].form;
    const Reduction reduction(dtype, Op::sum);
    std::byte* const wide = data_ + layout[index].offset;
    if (!reduction.widens() && !are_kept_) {
      totals.emplace_back(wide_, wide);
      continue;
    }
    const auto own = std::make_shared<Buffer>();
    std::byte* const copy = room_in(*own, elements * size_of(dtype));
    reduction.narrow(wide, copy, elements);
    totals.emplace_back(own, copy);
  }
  return totals;
}

}  // namespace distinit::detail
