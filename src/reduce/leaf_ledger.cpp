#include "reduce/leaf_ledger.hpp"

#include <fmt/format.h>

#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

std::string describe_leaves(LeafRange leaves) {
  if (leaves.empty()) return "no leaves";
  if (leaves.size() == 1) return fmt::format("leaf {}", leaves.front());
  return fmt::format("leaves {} to {}", leaves.front(), leaves.back());
}

std::string describe_layout(int leaves, std::span<const std::size_t> sizes) {
  std::string text = fmt::format("{} {}", leaves, leaves == 1 ? "leaf" : "leaves");
  if (sizes.size() == 1) return text;
  std::uint64_t hash = 0;
  for (const std::size_t size : sizes) hash = mixed(hash + size + 1);
  return fmt::format("{} of {} (sizes #{:016x})", text, counted(sizes.size(), "tensor"), hash);
}

std::size_t checked_total(std::span<const std::size_t> sizes) {
  constexpr std::size_t most = std::size_t{1} << 48U;
  std::size_t elements = 0;
  for (const std::size_t size : sizes) {
    if (size > most - elements) {
      fail_input("a TreeSum cannot take a tensor of {} elements; the limit is 2^48 in all", size);
    }
    elements += size;
  }
  return elements;
}

}  // namespace

LeafLedger::LeafLedger(const Group& group, int leaves, std::span<const std::size_t> sizes,
                       Label label)
    : own_(leaves_of(group, leaves)),
      sizes_(sizes.begin(), sizes.end()),
      elements_(checked_total(sizes)),
      layout_(describe_layout(leaves, sizes)) {
  label_.assign(label);
}

Call LeafLedger::call(std::string_view kind, DType dtype, std::string_view failure) const {
  return {.kind = kind,
          .label = label_.get(),
          .same_site = true,
          .dtype = dtype,
          .elements = elements_,
          .arguments = layout_,
          .failure = failure};
}

void LeafLedger::check_turn(int leaf) const {
  const int first = *own_.begin();
  if (leaf < first || leaf - first >= std::ssize(own_)) {
    fail_input("TreeSum::add: leaf {} is not this rank's, which has {}; loop over my_leaves()",
               leaf, describe_leaves(own_));
  }
  if (leaf < first + added_) {
    fail_input("TreeSum::add: leaf {} was added twice; call finish() or reset() between steps",
               leaf);
  }
  if (leaf > first + added_) {
    fail_input("TreeSum::add: leaf {} is out of order; add leaf {} first", leaf, first + added_);
  }
}

void LeafLedger::refuse_leaf_if(int leaf, const std::string& problem) {
  if (!problem.empty()) fail_input("TreeSum::add: leaf {} {}", leaf, problem);
}

std::string LeafLedger::describe_count(std::size_t tensors) const {
  return fmt::format("has {}, but the TreeSum was made for {}", counted(tensors, "tensor"),
                     sizes_.size());
}

std::string LeafLedger::describe_size(std::size_t tensor, std::size_t size) const {
  return fmt::format("has {}{}, but the TreeSum was made for {}", counted(size, "element"),
                     sizes_.size() > 1 ? fmt::format(" in tensor {}", tensor) : "", sizes_[tensor]);
}

std::string LeafLedger::describe_unfinished(std::string_view kind,
                                            const std::string& total_problem) const {
  if (added_ < std::ssize(own_)) {
    return fmt::format("{}: leaf {} is missing; add {} first", kind, own_[added_],
                       describe_leaves(own_));
  }
  return total_problem.empty() ? "" : fmt::format("{}: the total {}", kind, total_problem);
}

}  // namespace distinit::detail
