#include "reduce/any_tree_sum.hpp"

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

std::string describe_arguments(int leaves, std::span<const std::size_t> sizes) {
  std::string text = fmt::format("{} {}", leaves, leaves == 1 ? "leaf" : "leaves");
  if (sizes.size() == 1) return text;
  std::uint64_t hash = 0;
  for (const std::size_t size : sizes) hash = mixed(hash + size + 1);
  return fmt::format("{} of {} (sizes #{:016x})", text, counted(sizes.size(), "tensor"), hash);
}

std::size_t checked_total(std::span<const std::size_t> sizes) {
  constexpr std::size_t max_elements = std::size_t{1} << 48U;
  std::size_t elements = 0;
  for (const std::size_t size : sizes) {
    if (size > max_elements - elements) {
      fail_input("a TreeSum cannot take a tensor of {} elements; the limit is 2^48 in all", size);
    }
    elements += size;
  }
  return elements;
}

std::vector<GradientForm> forms_of(DType dtype, std::span<const std::size_t> sizes) {
  std::vector<GradientForm> forms;
  for (const std::size_t size : sizes) forms.push_back({dtype, size});
  return forms;
}

}  // namespace

AnyTreeSum::AnyTreeSum(const Group& group, DType dtype, int leaves,
                       std::span<const std::size_t> sizes, Label label, Packing packing,
                       std::string_view suffix)
    : own_leaves_(leaves_of(group, leaves)),
      group_(group),
      dtype_(dtype),
      leaves_(leaves),
      elements_(checked_total(sizes)),
      layout_(forms_of(dtype, sizes), packing),
      stack_(layout_, leaves, {*own_leaves_.begin(), *own_leaves_.end()},
             LeafStack::InTotals::none),
      arguments_(describe_arguments(leaves, sizes).append(suffix)) {
  label_.assign(label);
}

void AnyTreeSum::refuse_while_finishing(std::string_view kind) const {
  if (!is_finishing_) return;
  channel_of(group_).progress().check_caller(kind);
  refuse_call("{} was called while the sum is being finished; wait for its Work first", kind);
}

void AnyTreeSum::check_leaf(int leaf, bool may_be_empty) const {
  const int first = *own_leaves_.begin();
  if (leaf < first || leaf - first >= std::ssize(own_leaves_)) {
    fail_input("TreeSum::add: leaf {} is not this rank's, which has {}; loop over my_leaves()",
               leaf, describe_leaves(own_leaves_));
  }
  if (leaf < first + added_) {
    fail_input("TreeSum::add: leaf {} was added twice; call finish() or reset() between steps",
               leaf);
  }
  if (leaf > first + added_) {
    fail_input("TreeSum::add: leaf {} is out of order; add leaf {} first", leaf, first + added_);
  }
  if (const std::string problem = size_problem(may_be_empty); !problem.empty())
    fail_input("TreeSum::add: leaf {} {}", leaf, problem);
}

std::string AnyTreeSum::size_problem(bool may_be_empty) const {
  if (tensors_.size() != layout_.size()) {
    return fmt::format("has {}, but the TreeSum was made for {}",
                       counted(tensors_.size(), "tensor"), layout_.size());
  }
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const std::size_t size = tensors_[i].elements;
    if (size == layout_[i].elements || (size == 0 && may_be_empty)) continue;
    return fmt::format("has {}{}, but the TreeSum was made for {}", counted(size, "element"),
                       tensors_.size() > 1 ? fmt::format(" in tensor {}", i) : "",
                       layout_[i].elements);
  }
  return "";
}

Call AnyTreeSum::scatter_call() {
  constexpr std::string_view kind = "TreeSum::finish_scatter";
  refuse_while_finishing(kind);
  return finishing_call(kind, "");
}

Call AnyTreeSum::finishing_call(std::string_view kind, std::string_view total_problem) {
  if (added_ < std::ssize(own_leaves_)) {
    failure_ = fmt::format("{}: leaf {} is missing; add {} first", kind, own_leaves_[added_],
                           describe_leaves(own_leaves_));
  } else {
    failure_ = total_problem.empty() ? "" : fmt::format("{}: the total {}", kind, total_problem);
  }
  return {.kind = kind,
          .label = label_.get(),
          .same_site = true,
          .dtype = dtype_,
          .elements = elements_,
          .arguments = arguments_,
          .failure = failure_};
}

Task AnyTreeSum::run_and_reset(Finishing /*finishing*/, Task task) {
  co_await std::move(task);
  added_ = 0;
}

}  // namespace distinit::detail
