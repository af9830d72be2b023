#include "gradients/early_sum.hpp"

#include <atomic>
#include <limits>

#include "collective/job.hpp"
#include "gradients/path.hpp"

namespace distinit::detail {

/// What one step's operation shares with its caller.
struct EarlySum::Flight {
  static Task sum(std::shared_ptr<Flight> flight, std::vector<std::shared_ptr<void>> /*memory*/,
                  Channel& channel, const Call& call) {
    Flight& self = *flight;
    co_await channel.open(call);

    // A rank may exit from inside a leaf, and its exit waits for what is in flight.
    const Reducer::Supply supply = [&self, &channel](std::size_t bytes) {
      return self.released >= bytes || channel.progress().is_exiting();
    };
    co_await channel.parked_until([&supply] { return supply(1); });
    co_await sum_runs(*self.reducer, self.runs, self.partials, self.totals, &supply);
  }

  std::shared_ptr<Reducer> reducer;
  std::vector<GradientLayout::Run> runs;
  std::vector<const std::byte*> partials;
  std::byte* totals = nullptr;
  std::atomic<std::size_t> released = 0;
};

EarlySum::EarlySum(const Group& group, int leaves)
    : group_(private_copy_of(group)),
      leaves_(leaves),
      reducer_(std::make_shared<Reducer>(channel_of(group_), leaves)) {}

EarlySum::~EarlySum() {
  if (is_child_process()) return;
  release_all();
  leave_to_job(group_.job(), std::move(sum_));
}

void EarlySum::start(const Call& call, const GradientLayout& layout, std::byte* totals,
                     std::vector<std::shared_ptr<void>> memory) {
  const auto flight = std::make_shared<Flight>();
  flight->reducer = reducer_;
  flight->runs = layout.runs();
  flight->totals = totals;
  // A step that is left before its last leaf must still send something.
  const LeafSpan own = owned_leaves(leaves_, group_.size(), group_.rank());
  flight->partials.assign(subtrees_of(own, leaves_).size(), totals);
  flight_ = flight;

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

void EarlySum::wait() { std::exchange(sum_, {}).wait(); }

}  // namespace distinit::detail
