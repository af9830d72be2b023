#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "gradients/layout.hpp"
#include "support/buffer.hpp"

namespace distinit::detail {

/// The memory of the summed gradients. It is lent to the framework's tensors, and used again once
/// they are gone, which saves a copy and the page faults of new memory.
class GradientTotals {
 public:
  /// Makes a buffer of wide values that nobody else holds.
  void begin(const GradientLayout& layout);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::shared_ptr<void> owner() const { return wide_; }

  /// Each gradient in its own type, by index.
  [[nodiscard]] std::vector<std::shared_ptr<void>> lend(const GradientLayout& layout);

 private:
  std::shared_ptr<Buffer> wide_;
  std::byte* data_ = nullptr;
  /// The program keeps gradients past their step. Each would hold on to a whole buffer, so from
  /// then on it gets copies.
  bool are_kept_ = false;
};

}  // namespace distinit::detail
