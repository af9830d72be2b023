#include <fmt/core.h>

#include <distinit/sum.hpp>

#include "reduce/leaf_stack.hpp"
#include "reduce/reducer.hpp"
#include "runtime/job.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit {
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
  for (const std::size_t size : sizes) hash = detail::mixed(hash + size + 1);
  return fmt::format("{} of {} (sizes #{:016x})", text, detail::counted(sizes.size(), "tensor"),
                     hash);
}

std::span<const std::size_t> checked_sizes(std::span<const std::size_t> sizes) {
  constexpr std::size_t most = std::size_t{1} << 48U;
  std::size_t elements = 0;
  for (const std::size_t size : sizes) {
    if (size > most - elements)
      detail::fail_input("a TreeSum cannot take a tensor of {} elements; the limit is 2^48 in all",
                         size);
    elements += size;
  }
  return sizes;
}

/// Empty if the tensors have the sizes.
template <class Tensor>
std::string size_problem(std::span<const Tensor> tensors, std::span<const std::size_t> sizes,
                         bool may_be_empty) {
  if (tensors.size() != sizes.size()) {
    return fmt::format("has {}, but the TreeSum was made for {}",
                       detail::counted(tensors.size(), "tensor"), sizes.size());
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (tensors[i].size() == sizes[i] || (may_be_empty && tensors[i].empty())) continue;
    return fmt::format("has {}{}, but the TreeSum was made for {}",
                       detail::counted(tensors[i].size(), "element"),
                       sizes.size() > 1 ? fmt::format(" in tensor {}", i) : "", sizes[i]);
  }
  return "";
}

}  // namespace

LeafRange leaves_of(const Context& dist, int leaves) {
  if (leaves < 1) detail::fail_input("a sum cannot have {} leaves; use 1 or more", leaves);
  const detail::LeafSpan own = detail::owned_leaves(leaves, dist.size(), dist.rank());
  return LeafRange(own.first, own.last);
}

template <Summable T>
class TreeSum<T>::State {
 public:
  State(const Context& dist, int leaves, std::span<const std::size_t> sizes, Label label)
      : channel_(detail::channel_of(dist)),
        own_(leaves_of(dist, leaves)),
        name_(label.name()),
        site_(label.site()),
        layout_(describe_layout(leaves, sizes)),
        stack_(leaves, checked_sizes(sizes)),
        reducer_(channel_, leaves) {}

  [[nodiscard]] LeafRange own_leaves() const { return own_; }

  void add(int leaf, std::span<const std::span<const T>> tensors, bool may_be_empty) {
    check_turn(leaf);
    if (const std::string problem = size_problem(tensors, stack_.sizes(), may_be_empty);
        !problem.empty()) {
      detail::fail_input("TreeSum::add: leaf {} {}", leaf, problem);
    }
    stack_.push(leaf, tensors);
    ++added_;
  }

  void finish(std::span<const std::span<T>> totals) {
    std::string failure = size_problem(totals, stack_.sizes(), false);
    if (!failure.empty()) failure.insert(0, "TreeSum::finish: the total ");
    if (added_ < std::ssize(own_)) {
      failure = fmt::format("TreeSum::finish: leaf {} is missing; add {} first", own_[added_],
                            describe_leaves(own_));
    }
    channel_.enter({.kind = "TreeSum::finish",
                    .label = name_.empty() ? Label(site_) : Label(name_),
                    .same_site = true,
                    .dtype = dtype_of<T>(),
                    .elements = stack_.elements(),
                    .arguments = layout_,
                    .failure = failure});
    sum_into(totals);
    reset();
  }

  void reset() noexcept {
    stack_.clear();
    added_ = 0;
  }

 private:
  void check_turn(int leaf) const {
    const int first = *own_.begin();
    if (leaf < first || leaf - first >= std::ssize(own_)) {
      detail::fail_input(
          "TreeSum::add: leaf {} is not this rank's, which has {}; loop over my_leaves()", leaf,
          describe_leaves(own_));
    }
    if (leaf < first + added_) {
      detail::fail_input(
          "TreeSum::add: leaf {} was added twice; call finish() or reset() between steps", leaf);
    }
    if (leaf > first + added_) {
      detail::fail_input("TreeSum::add: leaf {} is out of order; add leaf {} first", leaf,
                         first + added_);
    }
  }

  void sum_into(std::span<const std::span<T>> totals) {
    using W = detail::Wide<T>;
    if constexpr (std::is_same_v<T, W>) {
      if (totals.size() == 1)
        return reducer_.run<W>(stack_.partials(), totals[0].data(), totals[0].size());
    }
    W* wide = stack_.bottom();
    reducer_.run<W>(stack_.partials(), wide, stack_.elements());
    for (const std::span<T> total : totals) {
      detail::narrow(wide, total.data(), total.size());
      wide += total.size();
    }
  }

  detail::Channel& channel_;
  LeafRange own_;
  std::string name_;
  std::source_location site_;
  std::string layout_;
  detail::LeafStack<T> stack_;
  detail::Reducer reducer_;
  int added_ = 0;
};

template <Summable T>
TreeSum<T>::TreeSum(const Context& dist, int leaves, std::size_t elements, Label label)
    : TreeSum(dist, leaves, std::span(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Context& dist, int leaves, std::span<const std::size_t> sizes,
                    Label label)
    : state_(std::make_unique<State>(dist, leaves, sizes, label)) {}

template <Summable T>
TreeSum<T>::TreeSum(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>& TreeSum<T>::operator=(TreeSum&&) noexcept = default;

template <Summable T>
TreeSum<T>::~TreeSum() = default;

template <Summable T>
LeafRange TreeSum<T>::my_leaves() const noexcept {
  return state_->own_leaves();
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const T> values) {
  state_->add(leaf, {&values, 1}, /*may_be_empty=*/false);
}

template <Summable T>
void TreeSum<T>::add(int leaf, std::span<const std::span<const T>> tensors) {
  state_->add(leaf, tensors, /*may_be_empty=*/true);
}

template <Summable T>
void TreeSum<T>::finish(std::span<T> total) {
  state_->finish({&total, 1});
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals) {
  state_->finish(totals);
}

template <Summable T>
void TreeSum<T>::reset() noexcept {
  state_->reset();
}

template class TreeSum<float>;
template class TreeSum<double>;
template class TreeSum<Float16>;
template class TreeSum<BFloat16>;

}  // namespace distinit
