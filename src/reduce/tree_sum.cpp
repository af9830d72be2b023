#include <atomic>
#include <distinit/sum.hpp>

#include "reduce/leaf_ledger.hpp"
#include "reduce/leaf_stack.hpp"
#include "reduce/reducer.hpp"
#include "reduce/scatter.hpp"
#include "support/fail.hpp"

namespace distinit {

LeafRange leaves_of(const Group& group, int leaves) {
  if (leaves < 1) detail::fail_input("a sum cannot have {} leaves; use 1 or more", leaves);
  if (!group) static_cast<void>(group.job());  // Throws.
  const detail::LeafSpan own = detail::owned_leaves(leaves, group.size(), group.rank());
  return LeafRange(own.first, own.last);
}

template <Summable T>
class TreeSum<T>::State : public std::enable_shared_from_this<State> {
 public:
  State(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
      : group_(group),
        ledger_(group, leaves, sizes, label),
        stack_(leaves, sizes),
        reducer_(detail::channel_of(group), leaves) {}

  [[nodiscard]] LeafRange own_leaves() const { return ledger_.own_leaves(); }

  void add(int leaf, std::span<const std::span<const T>> tensors, bool may_be_empty) {
    refuse_while_finishing("TreeSum::add");
    ledger_.check_leaf(leaf, tensors, may_be_empty);
    stack_.push(leaf, tensors);
    ledger_.count_leaf();
  }

  Work finish(std::span<const std::span<T>> totals, detail::Mode mode) {
    constexpr std::string_view kind = "TreeSum::finish";
    refuse_while_finishing(kind);
    const std::string problem = ledger_.finish_problem(totals);
    return detail::Channel::start(group_, ledger_.call(kind, dtype_of<T>(), problem), mode,
                                  [&](detail::Channel& channel, const detail::Call& call) {
                                    totals_.assign(totals.begin(), totals.end());
                                    return sum_totals(Finishing(*this), channel, call);
                                  });
  }

  Work finish_scatter(detail::Result shard, detail::Mode mode) {
    constexpr std::string_view kind = "TreeSum::finish_scatter";
    refuse_while_finishing(kind);
    const std::string problem = ledger_.missing_leaf();
    return detail::Channel::start(group_, ledger_.call(kind, dtype_of<T>(), problem), mode,
                                  [&](detail::Channel& channel, const detail::Call& call) {
                                    return sum_shard(Finishing(*this), channel, call, shard);
                                  });
  }

  void reset() noexcept {
    if (!is_finishing_) clear();
  }

 private:
  using W = detail::Wide<T>;

  /// A task's hold on the sum, which may outlive the `TreeSum`.
  class Finishing {
   public:
    explicit Finishing(State& state) : state_(state.shared_from_this()) {
      state.is_finishing_ = true;
    }
    Finishing(Finishing&&) noexcept = default;
    ~Finishing() {
      if (state_) state_->is_finishing_ = false;
    }

   private:
    std::shared_ptr<State> state_;
  };

  void refuse_while_finishing(std::string_view kind) const {
    if (!is_finishing_) return;
    detail::channel_of(group_).progress().check_caller(kind);
    detail::refuse_call("{} was called while the sum is being finished; wait for its Work first",
                        kind);
  }

  void clear() noexcept {
    stack_.clear();
    ledger_.reset();
  }

  /// A large tensor is summed straight into its total. Small neighbours travel together.
  detail::Task sum_totals(Finishing /*hold*/, detail::Channel& channel, const detail::Call& call) {
    co_await channel.open(call);
    std::size_t offset = 0;
    for (std::span<const std::span<T>> rest = totals_; !rest.empty();) {
      const bool is_direct = goes_direct(rest.front());
      std::size_t tensors = 1;
      std::size_t count = rest.front().size();
      while (!is_direct && tensors < rest.size() && !goes_direct(rest[tensors]))
        count += rest[tensors++].size();

      void* const total =
          is_direct ? static_cast<void*>(rest.front().data()) : stack_.bottom() + offset;
      co_await reducer_.run(stack_.reduction(), stack_.partials(), offset,
                            static_cast<std::byte*>(total), count);
      if (!is_direct) copy_out(static_cast<const W*>(total), rest.first(tensors));
      offset += count;
      rest = rest.subspan(tensors);
    }
    clear();
  }

  [[nodiscard]] bool goes_direct(std::span<T> total) const {
    constexpr std::size_t large_bytes = std::size_t{4} << 20U;
    return std::is_same_v<T, W> && (totals_.size() == 1 || total.size_bytes() >= large_bytes);
  }

  static void copy_out(const W* wide, std::span<const std::span<T>> totals) {
    for (const std::span<T> total : totals) {
      detail::narrow(wide, total.data(), total.size());
      wide += total.size();
    }
  }

  detail::Task sum_shard(Finishing /*hold*/, detail::Channel& channel, const detail::Call& call,
                         detail::Result shard) {
    const detail::ScatteredSum sum{stack_.reduction(), stack_.leaves(),   stack_.partials(),
                                   /*are_wide=*/true,  stack_.elements(), /*row=*/1,         shard};
    co_await reduce_scatter(channel, call, sum);
    clear();
  }

  Group group_;
  detail::LeafLedger ledger_;
  detail::LeafStack<T> stack_;
  detail::Reducer reducer_;
  std::vector<std::span<T>> totals_;
  std::atomic<bool> is_finishing_ = false;
};

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::size_t elements, Label label)
    : TreeSum(group, leaves, std::span(&elements, 1), label) {}

template <Summable T>
TreeSum<T>::TreeSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
    : state_(std::make_shared<State>(group, leaves, sizes, label)) {}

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
  state_->finish({&total, 1}, detail::Mode::blocking).wait();
}

template <Summable T>
void TreeSum<T>::finish(std::span<const std::span<T>> totals) {
  state_->finish(totals, detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<T> total) {
  return state_->finish({&total, 1}, detail::Mode::async);
}

template <Summable T>
Work TreeSum<T>::finish_async(std::span<const std::span<T>> totals) {
  return state_->finish(totals, detail::Mode::async);
}

template <Summable T>
void TreeSum<T>::finish_scatter(std::vector<T>& shard) {
  state_->finish_scatter(detail::result_in(shard), detail::Mode::blocking).wait();
}

template <Summable T>
Work TreeSum<T>::finish_scatter_async(std::vector<T>& shard) {
  return state_->finish_scatter(detail::result_in(shard), detail::Mode::async);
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
