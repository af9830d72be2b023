#include "transport/transfers.hpp"

#include <algorithm>
#include <thread>

#include "support/chunks.hpp"
#include "support/clock.hpp"
#include "transport/mpi.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

/// MPI counts in `int`.
constexpr std::size_t most_bytes_for_mpi = std::size_t{1} << 30U;

}  // namespace

void Transfers::send(int peer, int tag, std::span<const std::byte> bytes) {
  const InMpiCall in_mpi;
  for_each_chunk(bytes, most_bytes_for_mpi, [&](std::span<const std::byte> message) {
    note_error(MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, peer, tag,
                         comm_, new_request()));
  });
}

void Transfers::receive(int peer, int tag, std::span<std::byte> bytes) {
  const InMpiCall in_mpi;
  for_each_chunk(bytes, most_bytes_for_mpi, [&](std::span<std::byte> message) {
    note_error(MPI_Irecv(message.data(), static_cast<int>(message.size()), MPI_BYTE, peer, tag,
                         comm_, new_request()));
  });
}

void Transfers::start_barrier() { note_error(MPI_Ibarrier(comm_, new_request())); }

void Transfers::start_sum(std::span<std::int64_t> values) {
  note_error(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()),
                            MPI_INT64_T, MPI_SUM, comm_, new_request()));
}

void Transfers::note_error(int code) {
  if (error_ == MPI_SUCCESS) error_ = code;
}

bool Transfers::test_first(std::uint64_t count) {
  if (count > completed_ && error_ == MPI_SUCCESS) test_oldest(count - completed_);
  return count <= completed_ && error_ == MPI_SUCCESS;
}

void Transfers::test_oldest(std::size_t count) {
  const InMpiCall in_mpi;
  statuses_.resize(count);
  int all_done = 0;
  const int code =
      MPI_Testall(static_cast<int>(count), requests_.data(), &all_done, statuses_.data());
  if (code == MPI_SUCCESS) {
    if (all_done == 0) return;
    requests_.erase(requests_.begin(), requests_.begin() + static_cast<std::ptrdiff_t>(count));
    completed_ += count;
    return;
  }
  int kind = 0;
  MPI_Error_class(code, &kind);
  for (const MPI_Status& status : statuses_) {
    if (kind == MPI_ERR_IN_STATUS && status.MPI_ERROR != MPI_ERR_PENDING)
      note_error(status.MPI_ERROR);
  }
  note_error(code);
}

void Transfers::poll_mpi() const {
  const InMpiCall in_mpi;
  // MPI makes progress only if the probe finds no message, so this uses a tag that nobody sends.
  int has_come = 0;
  MPI_Iprobe(MPI_ANY_SOURCE, tags::unused, comm_, &has_come, MPI_STATUS_IGNORE);
}

bool Transfers::cancel(const std::set<Transfers*>& all) {
  using namespace std::chrono_literals;
  for (Transfers* const transfers : all) {
    const InMpiCall in_mpi;
    // A cancelled transfer completes too, and must not be taken for one that has brought its data.
    transfers->note_error(MPI_ERR_OTHER);
    for (MPI_Request& request : transfers->requests_) {
      if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    }
  }
  const auto has_ended = [](Transfers* transfers) {
    if (!transfers->empty()) transfers->test_oldest(transfers->requests_.size());
    return transfers->empty();
  };
  for (const auto end = Clock::now() + 500ms; !std::ranges::all_of(all, has_ended);) {
    if (Clock::now() >= end) return false;
    std::this_thread::sleep_for(100us);
  }
  return true;
}

}  // namespace distinit::detail
