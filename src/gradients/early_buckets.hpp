#pragma once

#include <distinit/group.hpp>
#include <distinit/work.hpp>
#include <memory>
#include <vector>

#include "device/link.hpp"
#include "device/stream_order.hpp"

namespace distinit::detail {

/// One step's sum on GPUs, which takes each bucket once every rank has released it. So no NCCL
/// kernel waits for a host that is late, where it would hold the GPU and have no deadline.
class EarlyBuckets {
 public:
  /// Collective on `group`, whose link has prepared `plan`, and does not block. `memory` owns the
  /// plan's buffers, which are written in `order`.
  EarlyBuckets(const Group& group, const Call& call, device::Plan plan, std::size_t buckets,
               std::shared_ptr<const device::StreamOrder> order,
               std::vector<std::shared_ptr<void>> memory);
  EarlyBuckets(const EarlyBuckets&) = delete;
  EarlyBuckets& operator=(const EarlyBuckets&) = delete;
  /// Does not block. The job finishes what is in flight.
  ~EarlyBuckets();

  [[nodiscard]] std::size_t released() const;
  /// The next bucket is ready after the work that `stream` has now.
  void release_next(device::Stream stream);
  /// The rest are ready after the latest work in `order`, whatever they hold.
  void release_all() noexcept;

  /// Once all are released.
  void wait();

 private:
  struct Flight;

  Group group_;
  /// The task does not hold it, since a framework's memory may not be released on any thread.
  std::vector<std::shared_ptr<void>> memory_;
  std::shared_ptr<Flight> flight_;
  Work sum_;
};

}  // namespace distinit::detail
