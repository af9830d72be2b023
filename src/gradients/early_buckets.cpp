#include "gradients/early_buckets.hpp"

#include <atomic>
#include <deque>

#include "gradients/path.hpp"

namespace distinit::detail {

/// What the operation shares with its caller.
struct EarlyBuckets::Flight {
  static Task sum(std::shared_ptr<Flight> flight, Channel& channel, const Call& call,
                  device::Plan plan) {
    co_await channel.open(call);
    Task running = device::route_of(channel).link->run(
        std::move(plan), [&](std::size_t bucket, device::Stream stream) {
          return flight->wait_for(bucket, stream, channel, call);
        });
    co_await std::move(running);
  }

  Task wait_for(std::size_t bucket, device::Stream stream, Channel& channel, const Call& call) {
    // A rank may exit from inside a leaf, and its exit waits for what is in flight.
    co_await channel.parked_until([this, bucket, &channel] {
      return bucket < released || is_all_released || channel.progress().is_exiting();
    });
    co_await channel.open(call);
    (bucket < released ? ready[bucket] : order->last()).precede(stream);
  }

  std::shared_ptr<const device::StreamOrder> order;
  /// One for each bucket: the host runs ahead of the GPU, so a later record would come too late.
  std::deque<device::Event> ready;
  std::atomic<std::size_t> released = 0;
  std::atomic<bool> is_all_released = false;
};

EarlyBuckets::EarlyBuckets(const Group& group, const Call& call, device::Plan plan,
                           std::size_t buckets, std::shared_ptr<const device::StreamOrder> order,
                           std::vector<std::shared_ptr<void>> memory)
    : group_(group), memory_(std::move(memory)), flight_(std::make_shared<Flight>()) {
  const device::OwnGpu& gpu = device::OwnGpu::of(Context(group.job()));
  flight_->order = std::move(order);
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) flight_->ready.emplace_back(gpu);
  sum_ = Channel::start(group, call, Mode::async, [&](Channel& channel, const Call& kept) {
    return device::guarded(group.job(), &gpu, Flight::sum(flight_, channel, kept, std::move(plan)));
  });
}

EarlyBuckets::~EarlyBuckets() {
  if (is_child_process()) return;
  release_all();
  leave_to_job(group_.job(), std::move(sum_), std::move(memory_));
}

std::size_t EarlyBuckets::released() const { return flight_->released; }

void EarlyBuckets::release_next(device::Stream stream) {
  flight_->ready.at(flight_->released).record(stream);
  ++flight_->released;
  group_.channel()->unpark();
}

void EarlyBuckets::release_all() noexcept {
  if (!is_child_process() && !flight_->is_all_released.exchange(true)) group_.channel()->unpark();
}

void EarlyBuckets::wait() { sum_.wait(); }

}  // namespace distinit::detail
