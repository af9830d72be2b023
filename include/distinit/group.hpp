#pragma once

#include <mpi.h>

#include <distinit/label.hpp>
#include <memory>

namespace distinit {

namespace detail {
class Channel;
struct Job;
}  // namespace detail

/// A subset of the job's ranks, numbered from 0. Its members make the same collective calls on it,
/// in the same order and from one thread at a time. Different groups are independent of each other.
///
/// Copies are cheap, and refer to the same group. Destroying the last copy does not communicate.
class Group {
 public:
  /// An empty group, which `split` returns to a rank that joins none. Collectives on it throw.
  Group() noexcept = default;

  /// Not part of the public API.
  Group(detail::Job& job, std::shared_ptr<detail::Channel> channel, int rank, int size) noexcept
      : job_(&job), channel_(std::move(channel)), rank_(rank), size_(size) {}

  /// Whether this rank is a member.
  explicit operator bool() const noexcept { return size_ > 0; }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  /// Collective, like `MPI_Comm_split`. Ranks with the same `color`, from 0 up, form a group. They
  /// are ordered by `key`, and then by their rank in this group. A rank that passes `MPI_UNDEFINED`
  /// joins none. Messages call the new group "name/color", where the name is the label's, or else
  /// this group's. All ranks pass the same name.
  [[nodiscard]] Group split(int color, int key = 0, Label label = {}) const;

  /// A communicator for your own MPI calls, which distinit's messages do not use. It is valid while
  /// the group exists and the job has not been finalized. Do not free it.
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
