#include "support/trials.hpp"

#include <fmt/format.h>

#include <array>
#include <memory>
#include <numeric>

#include "support/exact_reference.hpp"
#include "support/serial_reference.hpp"

namespace distinit::test {
namespace {

/// It has no `DType`, and its size divides no piece.
struct Triple {
  std::array<std::uint8_t, 3> bytes;
};

template <class T>
std::span<T> typed(Bytes& bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

bool are_equal(std::span<const std::byte> first, std::span<const std::byte> second) {
  return first.size() == second.size() &&
         (first.empty() || std::memcmp(first.data(), second.data(), first.size()) == 0);
}

/// One rank's side of a trial.
class TrialRun {
 public:
  TrialRun(const Group& group, const Trial& trial)
      : group_(group),
        trial_(trial),
        rank_(group.rank()),
        size_(group.size()),
        own_seed_(trial.seed + (trial.is_control ? 1 : 0)) {}

  Started start() && {
    switch (trial_.kind) {
      case TrialKind::allreduce:
        with_element([&]<class T>(T) { reduce<T>(); });
        break;
      case TrialKind::allreduce_sum:
        with_float([&]<class T>(T) { sum<T>(); });
        break;
      case TrialKind::reduce_scatter:
        with_number([&]<class T>(T) { scatter<T>(); });
        break;
      case TrialKind::tree_sum:
      case TrialKind::tree_scatter:
        with_float([&]<class T>(T) { tree<T>(); });
        break;
      case TrialKind::allgather:
        with_moved([&]<class T>(T) { gather<T>(); });
        break;
      case TrialKind::alltoall:
        with_moved([&]<class T>(T) { exchange<T>(); });
        break;
      case TrialKind::broadcast:
        with_moved([&]<class T>(T) { spread<T>(); });
        break;
      case TrialKind::ring:
        with_moved([&]<class T>(T) { ring<T>(); });
        break;
      case TrialKind::exact_sum:
        exact();
        break;
      case TrialKind::barrier:
        trial_.is_async ? keep(barrier_async(group_)) : barrier(group_);
    }
    const auto is_right = [held = held_] {
      return are_equal(held->result ? held->result() : held->values, held->expected);
    };
    return {is_right, std::move(works_)};
  }

 private:
  struct Held {
    Bytes values;
    Bytes sent;
    Bytes expected;
    /// Unset if the result is in `values`.
    std::function<std::span<const std::byte>()> result;
  };

  void with_float(const auto& use) const {
    if (trial_.dtype == DType::float16) return use(Float16());
    if (trial_.dtype == DType::bfloat16) return use(BFloat16());
    return trial_.dtype == DType::float64 ? use(0.0) : use(0.0F);
  }

  void with_number(const auto& use) const {
    if (trial_.dtype >= DType::float16) return with_float(use);
    if (size_of(trial_.dtype) <= 2) return use(std::int8_t());
    use(std::uint64_t());
  }

  void with_element(const auto& use) const {
    if (trial_.dtype >= DType::float16) return with_float(use);
    const auto use_match = [&](auto... zeros) {
      ((dtype_of<decltype(zeros)>() == trial_.dtype ? use(zeros) : void()), ...);
    };
    use_match(false, std::int8_t(), std::int16_t(), std::int32_t(), std::int64_t(), std::uint8_t(),
              std::uint16_t(), std::uint32_t(), std::uint64_t());
  }

  /// For operations that only move their values.
  void with_moved(const auto& use) const {
    return trial_.dtype >= DType::float16 ? use(0.0F) : use(Triple());
  }

  /// A number below `bound` on which all ranks agree. `what` tells the choices apart.
  [[nodiscard]] std::size_t choice(std::uint64_t what, std::size_t bound) const {
    return detail::mixed(detail::mixed(trial_.seed) ^ detail::mixed(what + 1)) % bound;
  }

  /// Nothing, `usual`, or something in between.
  [[nodiscard]] std::size_t uneven(std::uint64_t what, std::size_t usual) const {
    const std::size_t kind = choice(100 + 2 * what, 4);
    return kind == 0 ? 0 : kind == 1 ? usual : choice(101 + 2 * what, usual + 1);
  }

  void keep(Work work) { works_.push_back(std::move(work)); }

  template <class T>
  [[nodiscard]] std::size_t count() const {
    return trial_.bytes / sizeof(T);
  }

  /// It starts with stale values.
  template <class T>
  std::vector<T>& new_result() {
    const auto result = std::make_shared<std::vector<T>>(choice(0, 3));
    held_->result = [result] { return std::as_bytes(std::span(*result)); };
    return *result;
  }

  template <class T>
  static void append_block(Bytes& bytes, std::uint64_t seed, int block, std::size_t count) {
    const Bytes more = made_up_values<std::uint8_t>(seed, block, count * sizeof(T));
    bytes.insert(bytes.end(), more.begin(), more.end());
  }

  template <class T>
  void expect_shard(int leaves) {
    const auto length_of = [&](std::size_t rank) {
      return count<T>() / size_ + (rank < count<T>() % size_ ? 1 : 0);
    };
    std::size_t first = 0;
    for (int rank = 0; rank < rank_; ++rank) first += length_of(rank);
    held_->expected = reference_reduction<T>(Op::sum, trial_.seed, leaves, first, length_of(rank_));
  }

  template <class T>
  std::span<T> prepare_reduction(Op op) {
    held_->expected = reference_reduction<T>(op, trial_.seed, size_, 0, count<T>());
    return typed<T>(held_->values = made_up_values<T>(own_seed_, rank_, count<T>()));
  }

  template <class T>
  void reduce() {
    const std::span<T> values = prepare_reduction<T>(trial_.op);
    if (trial_.is_async) return keep(allreduce_async(group_, values, trial_.op, "trial"));
    allreduce(group_, values, trial_.op, "trial");
  }

  /// It matches an `allreduce` of the same name.
  template <class T>
  void sum() {
    const std::span<T> values = prepare_reduction<T>(Op::sum);
    if (trial_.is_async) return keep(allreduce_async(group_, values, Op::sum, "trial"));
    if (rank_ % 3 == 1) return allreduce(group_, values, Op::sum, "trial");
    allreduce_sum(group_, values, "trial");
  }

  template <class T>
  void scatter() {
    const std::span<T> values =
        typed<T>(held_->values = made_up_values<T>(own_seed_, rank_, count<T>()));
    expect_shard<T>(size_);
    std::vector<T>& shard = new_result<T>();
    if (trial_.is_async) return keep(reduce_scatter_sum_async(group_, values, shard, "trial"));
    reduce_scatter_sum(group_, values, shard, "trial");
  }

  /// The `Work` outlives its `TreeSum`.
  template <class T>
  void tree() {
    const int leaves = 1 + static_cast<int>(choice(1, choice(2, 3) == 0 ? size_ : 3 * size_ + 2));
    std::vector<std::size_t> sizes{count<T>()};
    for (std::size_t cuts = choice(3, 2) * choice(4, 5); cuts > 0; --cuts) {
      const std::size_t cut = uneven(cuts, sizes.back() / 2);
      sizes.push_back(std::exchange(sizes.back(), cut) - cut);
    }
    const auto tensors_of = [&]<class U>(std::span<U> all) {
      std::vector<std::span<U>> tensors(sizes.size());
      for (std::size_t i = 0, at = 0; i < sizes.size(); at += sizes[i++])
        tensors[i] = all.subspan(at, sizes[i]);
      return tensors;
    };

    TreeSum<T> tree(group_, leaves, sizes, "trial");
    for (const int leaf : tree.my_leaves()) {
      Bytes values = made_up_values<T>(own_seed_, leaf, count<T>());
      tree.add(leaf, tensors_of(typed<const T>(values)));
    }
    if (trial_.kind == TrialKind::tree_scatter) {
      expect_shard<T>(leaves);
      std::vector<T>& shard = new_result<T>();
      return trial_.is_async ? keep(tree.finish_scatter_async(shard)) : tree.finish_scatter(shard);
    }
    held_->expected = reference_reduction<T>(Op::sum, trial_.seed, leaves, 0, count<T>());
    held_->values.resize(held_->expected.size());
    const auto finish = [&](const auto& total) {
      return trial_.is_async ? keep(tree.finish_async(total)) : tree.finish(total);
    };
    const std::span<T> total = typed<T>(held_->values);
    sizes.size() == 1 ? finish(total) : finish(tensors_of(total));
  }

  template <class T>
  void gather() {
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t length = choice(1, 2) == 0 ? count<T>() : uneven(rank, count<T>());
      append_block<T>(held_->expected, trial_.seed, rank, length);
      if (rank == rank_) append_block<T>(held_->values, own_seed_, rank, length);
    }
    const std::span<T> values = typed<T>(held_->values);
    std::vector<T>& all = new_result<T>();
    if (trial_.is_async) return keep(allgather_async(group_, values, all));
    all = allgather(group_, values);
  }

  template <class T>
  void exchange() {
    const bool has_counts = choice(1, 2) == 0;
    const auto length_of = [&](int block) {
      return has_counts ? uneven(block, count<T>() / size_) : count<T>() / size_;
    };
    std::vector<std::size_t> counts;
    for (int peer = 0; peer < size_; ++peer) {
      const int out = rank_ * size_ + peer;
      const int in = peer * size_ + rank_;
      append_block<T>(held_->values, own_seed_, out, length_of(out));
      append_block<T>(held_->expected, trial_.seed, in, length_of(in));
      if (has_counts) counts.push_back(length_of(out));
    }
    const std::span<T> values = typed<T>(held_->values);
    std::vector<T>& result = new_result<T>();
    if (trial_.is_async) return keep(alltoall_async(group_, values, result, counts));
    result = alltoall(group_, values, counts);
  }

  template <class T>
  void spread() {
    const auto root = static_cast<int>(choice(1, size_));
    append_block<T>(held_->values, own_seed_, rank_, count<T>());
    append_block<T>(held_->expected, trial_.seed, root, count<T>());
    const std::span<T> values = typed<T>(held_->values);
    trial_.is_async ? keep(broadcast_async(group_, values, root)) : broadcast(group_, values, root);
  }

  /// A step of 0 sends to the rank itself.
  template <class T>
  void ring() {
    const auto step = static_cast<int>(choice(1, size_));
    const int to = (rank_ + step) % size_;
    const int from = (rank_ + size_ - step) % size_;
    append_block<T>(held_->sent, own_seed_, rank_, count<T>());
    append_block<T>(held_->expected, trial_.seed, from, count<T>());
    held_->values.resize(held_->sent.size());
    const std::span<T> out = typed<T>(held_->sent);
    const std::span<T> in = typed<T>(held_->values);
    if (choice(2 + rank_, 2) == 0) {
      keep(send_async(group_, out, to));
      trial_.is_async ? keep(receive_async(group_, in, from)) : receive(group_, in, from);
    } else {
      keep(receive_async(group_, in, from));
      trial_.is_async ? keep(send_async(group_, out, to)) : send(group_, out, to);
    }
  }

  void exact() {
    const auto value_of = [](std::uint64_t seed, int rank, std::size_t i) {
      const auto value = made_up_value<double>(seed, rank, i);
      return std::isfinite(value) ? std::ldexp(value, static_cast<int>(i % 5 * 20)) : 1;
    };
    std::vector<double> own;
    std::vector<double> all;
    for (int rank = 0; rank < size_; ++rank) {
      for (std::size_t i = 0; i < uneven(rank, 20) + (rank == 0 ? 3 : 0); ++i) {
        all.push_back(value_of(trial_.seed, rank, i));
        if (rank == rank_) own.push_back(value_of(own_seed_, rank, i));
      }
    }
    // Adding 0 drops the sign of a zero, which the reference does not keep.
    const auto bytes_of = [](double sum) {
      return periodic<double>(0, 1, [&](std::size_t) { return sum + 0.0; });
    };
    held_->expected = bytes_of(reference_exact_sum<double>(all));
    held_->values = bytes_of(exact_sum(group_, own));
  }

  const Group& group_;
  const Trial& trial_;
  int rank_;
  int size_;
  std::uint64_t own_seed_;
  std::shared_ptr<Held> held_ = std::make_shared<Held>();
  std::vector<Work> works_;
};

}  // namespace

std::string Trial::describe() const {
  constexpr std::array<const char*, trial_kinds> names{
      "allreduce", "allreduce_sum", "allgather", "reduce_scatter", "alltoall", "broadcast",
      "ring",      "exact_sum",     "tree_sum",  "tree_scatter",   "barrier"};
  return fmt::format("{}{} of {} bytes of {}, op {}, seed {}", names.at(static_cast<int>(kind)),
                     is_async ? " (async)" : "", bytes, name_of(dtype), static_cast<int>(op), seed);
}

Started start_trial(const Group& group, const Trial& trial) {
  return TrialRun(group, trial).start();
}

bool passes(const Group& group, const Trial& trial) {
  Started started = start_trial(group, trial);
  for (Work& work : started.works) work.wait();
  return started.is_right();
}

}  // namespace distinit::test
