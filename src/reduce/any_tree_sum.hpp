#pragma once

#include <atomic>
#include <cstddef>
#include <distinit/sum.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "collective/channel.hpp"
#include "reduce/leaf_stack.hpp"

namespace distinit::detail {

/// The implementation of `TreeSum` and `cuda::TreeSum` for any element type, in C++ and Python.
///
/// This base class tracks which leaf comes next, checks the sizes of the tensors, and refuses calls
/// while the sum is being finished. `HostTreeSum` and `device::TreeSum` supply the memory, run the
/// additions and move the data. The object must be owned by a `shared_ptr`, because an asynchronous
/// `finish` keeps it alive. A `stream` is a CUDA stream, which the host ignores.
class AnyTreeSum : public std::enable_shared_from_this<AnyTreeSum> {
 public:
  AnyTreeSum(const AnyTreeSum&) = delete;
  AnyTreeSum& operator=(const AnyTreeSum&) = delete;
  virtual ~AnyTreeSum() = default;

  [[nodiscard]] LeafRange own_leaves() const noexcept { return own_leaves_; }

  /// `tensors` is a list of spans. If `may_be_empty`, an empty span means a tensor of zeros.
  void add(int leaf, const auto& tensors, bool may_be_empty, void* stream = nullptr) {
    store_tensors("TreeSum::add", tensors);
    check_leaf(leaf, may_be_empty);
    add_leaf(leaf, stream);
    ++added_;
  }

  Work finish(const auto& totals, Mode mode, void* stream = nullptr) {
    constexpr std::string_view kind = "TreeSum::finish";
    store_tensors(kind, totals);
    return start_finish(finishing_call(kind, size_problem(/*may_be_empty=*/false)), mode, stream);
  }

  void reset() noexcept {
    if (!is_finishing_) added_ = 0;
  }

 protected:
  /// One of the caller's tensors. Its data is null if it is empty.
  struct Tensor {
    void* data;
    std::size_t elements;
  };

  /// `suffix` ends the description of each call, so that different kinds of sum do not match.
  AnyTreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
             Label label, Packing packing, std::string_view suffix);

  /// Adds `tensors()`, which have been checked.
  virtual void add_leaf(int leaf, void* stream) = 0;
  /// Calls `start` with a task that writes the total to `tensors()`.
  virtual Work start_finish(const Call& call, Mode mode, void* stream) = 0;

  /// As `Channel::start`. The sum refuses other calls until the task has ended. If the task
  /// succeeds, the next sum begins.
  Work start(const Call& call, Mode mode, const auto& make_task) {
    return Channel::start(group_, call, mode, [&](Channel& channel, const Call& kept) {
      return run_and_reset(Finishing(*this), make_task(channel, kept));
    });
  }

  /// Checks a `finish_scatter`, and returns its collective call.
  [[nodiscard]] Call scatter_call();

  /// The tensors of the current call of `add` or `finish`.
  [[nodiscard]] std::span<const Tensor> tensors() const { return tensors_; }

  LeafRange own_leaves_;
  Group group_;
  DType dtype_;
  int leaves_;
  /// The number of elements in all tensors together.
  std::size_t elements_;
  /// It has one bucket, or none if there is no tensor.
  SumLayout layout_;
  LeafStack stack_;

 private:
  /// While this object lives, the sum stays alive and counts as being finished.
  class Finishing {
   public:
    explicit Finishing(AnyTreeSum& sum) : sum_(sum.shared_from_this()) { sum.is_finishing_ = true; }
    Finishing(Finishing&&) noexcept = default;
    ~Finishing() {
      if (sum_) sum_->is_finishing_ = false;
    }

   private:
    std::shared_ptr<AnyTreeSum> sum_;
  };

  void store_tensors(std::string_view kind, const auto& spans) {
    refuse_while_finishing(kind);
    tensors_.clear();
    for (const auto& span : spans) {
      const void* const data = span.size() > 0 ? span.data() : nullptr;
      tensors_.push_back({const_cast<void*>(data), span.size()});
    }
  }

  void refuse_while_finishing(std::string_view kind) const;
  void check_leaf(int leaf, bool may_be_empty) const;
  /// Says how the sizes of `tensors_` are wrong, or returns an empty text.
  [[nodiscard]] std::string size_problem(bool may_be_empty) const;
  /// The call fails on all ranks if a leaf is missing, or if `total_problem` is not empty.
  [[nodiscard]] Call finishing_call(std::string_view kind, std::string_view total_problem);
  Task run_and_reset(Finishing finishing, Task task);

  StoredLabel label_;
  /// What the ranks compare when they finish, such as "8 leaves".
  std::string arguments_;
  /// The text to which the latest `finishing_call` refers.
  std::string failure_;
  std::vector<Tensor> tensors_;
  int added_ = 0;
  std::atomic<bool> is_finishing_ = false;
};

}  // namespace distinit::detail
