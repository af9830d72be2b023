#pragma once

#include <mpi.h>

#include <distinit/label.hpp>
#include <memory>

namespace distinit {

namespace detail {
class Channel;
struct Job;
}  // namespace detail

/// Some of the job's ranks, numbered from 0. Its members make the same collective calls on it in
/// the same order, from one thread at a time. Groups need not keep step with each other.
///
/// Copies are cheap and stand for the same group. Dropping the last one does not communicate.
class Group {
 public:
  /// No group, as `split` returns to a rank that joins none. Calls on it throw.
  Group() noexcept = default;

  /// Not part of the public API.
  Group(detail::Job& job, std::shared_ptr<detail::Channel> channel, int rank, int size) noexcept
      : job_(&job), channel_(std::move(channel)), rank_(rank), size_(size) {}

  /// Whether this rank is a member.
  explicit operator bool() const noexcept { return size_ > 0; }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  /// Collective, as `MPI_Comm_split`. Ranks with the same `color`, from 0 up, form a group, ordered
  /// by `key` and then by their rank here. A rank that passes `MPI_UNDEFINED` joins none. Messages
  /// call the group "name/color", after the label's name or else this group's. All
  /// ranks pass the same name.
  [[nodiscard]] Group split(int color, int key = 0, Label label = {}) const;

  /// For your own MPI calls, while the group lives and until the job is finalized. Do not free
  /// it. distinit's traffic uses another communicator.
  [[nodiscard]] MPI_Comm comm() const noexcept;

  /// Not part of the public API.
  [[nodiscard]] detail::Job& job() const;
  [[nodiscard]] const std::shared_ptr<detail::Channel>& channel() const noexcept {
    return channel_;
  }

 private:
  friend class Context;

  detail::Job* job_ = nullptr;
  std::shared_ptr<detail::Channel> channel_;
  int rank_ = -1;
  int size_ = 0;
};

}  // namespace distinit
