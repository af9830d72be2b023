#include "support/random_plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "support/mix.hpp"
#include "support/trials.hpp"

namespace distinit::test {
namespace {

/// This rank's group in one division of the job, and the ranks of the job that should be in it.
struct KnownGroup {
  Group group;
  std::vector<int> members;
};

class RandomPlan {
 public:
  RandomPlan(const Context& dist, std::uint64_t seed)
      : dist_(dist), seed_(seed), shared_(seed), own_(detail::mixed(seed) + dist.rank()) {}

  std::string run(int operations) && {
    add_standing_groups();
    for (int splits = 0; splits < 4; ++splits) add_split();
    for (int done = 0; done < operations;) {
      const auto in_flight = static_cast<int>(shared_() % 7);
      start_in_own_order(in_flight);
      finish_some(own_() % (flying_.size() + 1));
      // Blocking calls must come in one order, and a split is one.
      if (shared_() % 8 == 0) add_split();
      const std::size_t group = shared_() % groups_.size();
      start(group, random_trial(/*is_async=*/false));
      done += in_flight + 1;
    }
    // What is in flight outlives its group.
    groups_.clear();
    finish_some(flying_.size());
    return std::move(failures_);
  }

 private:
  struct Flying {
    std::string what;
    Started started;
  };

  [[nodiscard]] static std::vector<int> from_all(int value, MPI_Comm comm) {
    int size = 0;
    MPI_Comm_size(comm, &size);
    std::vector<int> values(size);
    MPI_Allgather(&value, 1, MPI_INT, values.data(), 1, MPI_INT, comm);
    return values;
  }

  void expect(bool holds, const std::string& what) {
    if (!holds) failures_ += fmt::format("plan {}: {}\n", seed_, what);
  }

  void add(const Group& group, std::vector<int> members) {
    const std::string what = fmt::format("the group of ranks {}", fmt::join(members, ","));
    expect(static_cast<bool>(group) != members.empty(), what + " has the wrong truth value");
    expect(group.size() == std::ssize(members), what + " has the wrong size");
    if (group) {
      expect(members.at(group.rank()) == dist_.rank(), what + " has the wrong rank");
      expect(from_all(dist_.rank(), group.comm()) == members, what + " is another to MPI");
    } else {
      expect(group.comm() == MPI_COMM_NULL, "no group has a communicator");
    }
    groups_.push_back({group, std::move(members)});
  }

  void add_standing_groups() {
    const auto alike_in = [&](int value) {
      const std::vector<int> values = from_all(value, dist_.comm());
      std::vector<int> ranks(values.size());
      std::iota(ranks.begin(), ranks.end(), 0);
      std::erase_if(ranks, [&](int rank) { return values[rank] != value; });
      return ranks;
    };
    add(dist_.world(), alike_in(0));
    add(dist_.local(), alike_in(dist_.node_rank()));
    add(dist_.cross(), alike_in(dist_.local_rank()));
  }

  void add_split() {
    const KnownGroup parent = groups_[shared_() % 2 == 0 ? 0 : shared_() % groups_.size()];
    const std::uint64_t colors = 1 + shared_() % 5 / 2;
    const bool some_stay_out = shared_() % 3 == 0;
    const std::uint64_t order = shared_() % 4;
    std::vector<int> color(dist_.size());
    std::vector<int> key(dist_.size());
    for (int rank = 0; rank < dist_.size(); ++rank) {
      color[rank] = static_cast<int>(shared_() % colors * 1000);
      if (some_stay_out && shared_() % 4 == 0) color[rank] = MPI_UNDEFINED;
      const auto any = static_cast<int>(shared_() % 2001) - 1000;
      key[rank] = std::array{0, -rank, any % 2, any}[order];
    }

    const int self = dist_.rank();
    std::vector<int> members = parent.members;
    std::erase_if(members, [&](int rank) {
      return color[rank] != color[self] || color[rank] == MPI_UNDEFINED;
    });
    std::ranges::stable_sort(members, {}, [&](int rank) { return key[rank]; });
    add(parent.group ? parent.group.split(color[self], key[self]) : Group(), members);
  }

  /// Many are within a few elements of a size at which an algorithm changes or a piece ends.
  std::size_t random_bytes() {
    const std::uint64_t kind = shared_() % 40;
    if (kind < 8) return shared_() % 40;
    if (kind < 16) return shared_() % 3000;
    if (kind < 20) return shared_() % 400'000;
    const std::size_t edge = std::size_t{kind == 39 ? 1024U : 8U << shared_() % 4} << 10U;
    const std::size_t ranks = 1 + shared_() % dist_.size();
    const std::size_t bytes = std::array{edge, edge / ranks, edge * ranks}[shared_() % 3];
    return bytes - 48 + shared_() % 16 * 4;
  }

  Trial random_trial(bool is_async) {
    Trial trial{.kind = static_cast<TrialKind>(shared_() % trial_kinds),
                .dtype = static_cast<DType>(shared_() % 2 == 0 ? shared_() % dtypes
                                                               : dtypes - 1 - shared_() % 4),
                .op = static_cast<Op>(shared_() % 4),
                .bytes = random_bytes(),
                .seed = shared_(),
                .is_async = is_async};
    // It has no asynchronous form.
    if (is_async && trial.kind == TrialKind::exact_sum) trial.kind = TrialKind::allreduce;
    // One form matches the other.
    if (!is_async && own_() % 4 == 0) trial.is_async = true;
    return trial;
  }

  void start(std::size_t index, Trial trial) {
    const KnownGroup& known = groups_[index];
    if (!known.group) return;
    // Groups that run side by side have different values.
    trial.seed += known.members.front();
    flying_.push_back(
        {fmt::format("{}, on ranks {}", trial.describe(), fmt::join(known.members, ",")),
         start_trial(known.group, trial)});
  }

  void start_in_own_order(int operations) {
    std::vector<std::list<Trial>> by_group(groups_.size());
    std::vector<std::size_t> turns(operations);
    for (std::size_t& group : turns) {
      group = shared_() % groups_.size();
      by_group[group].push_back(random_trial(/*is_async=*/true));
    }
    std::ranges::shuffle(turns, own_);
    for (const std::size_t group : turns) {
      start(group, by_group[group].front());
      by_group[group].pop_front();
    }
  }

  void finish_some(std::size_t count) {
    for (; count > 0; --count) {
      const auto chosen = std::next(flying_.begin(), static_cast<int>(own_() % flying_.size()));
      for (Work& work : chosen->started.works) {
        if (own_() % 3 != 0) work.wait();
        while (!work.test()) std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
      expect(chosen->started.is_right(), chosen->what);
      flying_.erase(chosen);
    }
  }

  const Context& dist_;
  std::uint64_t seed_;
  /// All ranks draw the same from the first.
  std::mt19937_64 shared_;
  std::mt19937_64 own_;
  std::vector<KnownGroup> groups_;
  std::list<Flying> flying_;
  std::string failures_;
};

}  // namespace

std::string run_random_plan(const Context& dist, std::uint64_t seed, int operations) {
  return RandomPlan(dist, seed).run(operations);
}

}  // namespace distinit::test
