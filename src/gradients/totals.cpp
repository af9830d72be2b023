#include "gradients/totals.hpp"

#include <algorithm>

namespace distinit::detail {
namespace {

std::byte* unshared_room(std::shared_ptr<Buffer>& buffer, std::size_t bytes) {
  if (buffer.use_count() != 1) buffer = std::make_shared<Buffer>();
  // An empty tensor needs an address too.
  return buffer->room_for<std::byte>(std::max<std::size_t>(bytes, 1));
}

}  // namespace

void GradientTotals::begin(const GradientLayout& layout) {
  are_kept_ |= wide_.use_count() > 1;
  data_ = unshared_room(wide_, layout.bytes());
}

std::vector<std::shared_ptr<void>> GradientTotals::lend(const GradientLayout& layout) {
  std::vector<std::shared_ptr<void>> totals;
  copies_.resize(layout.size());
  for (std::size_t index = 0; index < layout.size(); ++index) {
    const auto [dtype, elements] = layout[index].form;
    const Reduction reduction(dtype, Op::sum);
    std::byte* const wide = data_ + layout[index].offset;
    if (!reduction.widens() && !are_kept_) {
      totals.emplace_back(wide_, wide);
      continue;
    }
    std::byte* const copy = unshared_room(copies_[index], elements * size_of(dtype));
    reduction.narrow(wide, copy, elements);
    totals.emplace_back(copies_[index], copy);
  }
  return totals;
}

}  // namespace distinit::detail
