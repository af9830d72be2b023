#include "gradients/early_sum.hpp"

#include <array>
#include <atomic>
#include <limits>
#include <list>
#include <mutex>

#include "collective/job.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

/// Keeps the operations of a sum that is gone, until they have finished.
void leave_to_job(Job& job, Work work) {
  struct LeftWork {
    std::mutex mutex;
    std::list<Work> all;
  };
  const auto is_done = [](const Work& left) {
    return left.operation() == nullptr || left.operation()->is_done;
  };
  if (is_done(work)) return;
  auto& left = job.attachments.get<LeftWork>();
  const std::scoped_lock lock(left.mutex);
  left.all.remove_if(is_done);
  left.all.push_back(std::move(work));
}

}  // namespace

/// What one step's two operations share with their caller.
struct EarlySum::Flight {
  enum class Start { unknown, agreed, refused };

  /// Refuses the start when the check ends, or throws, without having agreed.
  struct RefuseUnlessAgreed {
    void operator()(Flight* flight) const {
      if (flight->start == Start::unknown) flight->start = Start::refused;
    }
  };

  static Task check(std::shared_ptr<Flight> flight, Channel& channel, const Call& call) {
    const std::unique_ptr<Flight, RefuseUnlessAgreed> guard(flight.get());
    // An "or" of these changes them if any two ranks' hashes differ.
    const std::array<std::uint64_t, 2> own{flight->layout_hash, ~flight->layout_hash};
    std::array<std::uint64_t, 2> all = own;
    co_await channel.open(call, std::as_writable_bytes(std::span(all)), combine_or);
    if (all == own) flight->start = Start::agreed;
  }

  static Task sum(std::shared_ptr<Flight> flight, std::shared_ptr<void> /*memory*/,
                  Channel& channel, const Call& call) {
    Flight& self = *flight;
    co_await until([&self] { return self.start != Start::unknown; });
    if (self.start == Start::refused) co_return;
    co_await channel.open(call);

    // A rank may exit from inside a leaf, and its exit waits for what is in flight.
    const Reducer::Supply supply = [&self, &channel](std::size_t bytes) {
      return self.released >= bytes || channel.progress().is_exiting();
    };
    co_await channel.parked_until([&supply] { return supply(1); });
    co_await sum_runs(*self.reducer, self.runs, self.partials, self.totals, &supply);
  }

  std::shared_ptr<Reducer> reducer;
  std::uint64_t layout_hash = 0;
  std::vector<GradientLayout::Run> runs;
  std::vector<const std::byte*> partials;
  std::byte* totals = nullptr;
  std::atomic<Start> start = Start::unknown;
  std::atomic<std::size_t> released = 0;
};

EarlySum::EarlySum(const Group& group, int leaves)
    : parent_(group),
      group_(group.split(0, group.rank(), "GradientSum")),
      leaves_(leaves),
      reducer_(std::make_shared<Reducer>(channel_of(group_), leaves)) {}

EarlySum::~EarlySum() {
  if (is_child_process()) return;
  release_all();
  leave_to_job(parent_.job(), std::move(check_));
  leave_to_job(parent_.job(), std::move(sum_));
}

void EarlySum::start(const Call& call, const GradientLayout& layout, std::byte* totals,
                     std::shared_ptr<void> memory) {
  const auto flight = std::make_shared<Flight>();
  flight->reducer = reducer_;
  flight->layout_hash = mixed(layout.hash() + leaves_);
  flight->runs = layout.runs();
  flight->totals = totals;
  // A step that is left before its last leaf must still send something.
  const LeafSpan own = owned_leaves(leaves_, group_.size(), group_.rank());
  flight->partials.assign(subtrees_of(own, leaves_).size(), totals);
  flight_ = flight;

  check_ = Channel::start(parent_, call, Mode::async, [&](Channel& channel, const Call& kept) {
    return Flight::check(flight, channel, kept);
  });
  sum_ = Channel::start(group_, call, Mode::async, [&](Channel& channel, const Call& kept) {
    return Flight::sum(flight, std::move(memory), channel, kept);
  });
}

void EarlySum::set_partials(std::span<const std::byte* const> partials) {
  std::ranges::copy(partials, flight_->partials.begin());
}

void EarlySum::release(std::size_t bytes) {
  const std::size_t before = flight_->released;
  if (bytes <= before) return;
  flight_->released = bytes;
  if (before == 0) group_.channel()->unpark();
}

void EarlySum::release_all() noexcept {
  if (flight_ && !is_child_process()) release(std::numeric_limits<std::size_t>::max());
}

bool EarlySum::wait_for_start() {
  std::exchange(check_, {}).wait();
  return flight_->start == Flight::Start::agreed;
}

void EarlySum::wait() { std::exchange(sum_, {}).wait(); }

}  // namespace distinit::detail
