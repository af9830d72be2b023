#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace distinit::python {

/// Holds the operations whose handle Python has dropped, until they have finished and their arrays
/// can be freed.
///
/// The operations of one queue finish in the order in which they were started. So only the oldest
/// of each queue needs a test, and a call takes no longer when thousands of others wait behind it.
template <class Queue, class Operation>
class Backlog {
 public:
  /// `start_order` is unique, and is higher for an operation that was started later.
  void add(Queue queue, std::uint64_t start_order, Operation operation) {
    queues_[queue].emplace(start_order, std::move(operation));
  }

  [[nodiscard]] std::vector<Operation> take_finished(const auto& has_finished) {
    std::vector<Operation> finished;
    for (auto& [queue, operations] : queues_) {
      while (!operations.empty() && has_finished(operations.begin()->second))
        finished.push_back(std::move(operations.extract(operations.begin()).mapped()));
    }
    std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
    return finished;
  }

  void for_each(const auto& visit) {
    for (auto& [queue, operations] : queues_) {
      for (auto& [start_order, operation] : operations) visit(operation);
    }
  }

 private:
  std::map<Queue, std::map<std::uint64_t, Operation>> queues_;
};

}  // namespace distinit::python
