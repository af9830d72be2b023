#include "transport/transfers.hpp"

#include <array>
#include <thread>

#include "support/clock.hpp"
#include "support/fail.hpp"

namespace distinit::detail {

int Transfers::send(int peer, int tag, std::span<const std::byte> bytes) {
  return MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, tag, comm_,
                   &requests_.emplace_back(MPI_REQUEST_NULL));
}

int Transfers::receive(int peer, int tag, std::span<std::byte> bytes) {
  return MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, tag, comm_,
                   &requests_.emplace_back(MPI_REQUEST_NULL));
}

int Transfers::test() {
  statuses_.resize(requests_.size());
  int all_done = 0;
  const int code = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &all_done,
                               statuses_.data());
  if (code == MPI_SUCCESS) {
    if (all_done != 0) requests_.clear();
    return code;
  }
  int kind = 0;
  MPI_Error_class(code, &kind);
  for (const MPI_Status& status : statuses_) {
    const int own = status.MPI_ERROR;
    if (kind == MPI_ERR_IN_STATUS && own != MPI_SUCCESS && own != MPI_ERR_PENDING) return own;
  }
  return code;
}

void Transfers::poll_mpi() const {
  // A tag that nobody sends, since MPI does not advance when the probe finds a message.
  constexpr int unused_tag = 32767;
  int has_come = 0;
  MPI_Iprobe(MPI_ANY_SOURCE, unused_tag, comm_, &has_come, MPI_STATUS_IGNORE);
}

void Transfers::cancel() {
  using namespace std::chrono_literals;
  for (MPI_Request& request : requests_) {
    if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
  }
  for (const auto end = Clock::now() + 500ms; !empty() && Clock::now() < end;) {
    if (test() != MPI_SUCCESS || !empty()) std::this_thread::sleep_for(100us);
  }
}

std::string mpi_error_text(int code) {
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return text.data();
}

bool needs_main_thread() {
  int level = 0;
  MPI_Query_thread(&level);
  return level < MPI_THREAD_SERIALIZED;
}

void refuse_off_main_thread(std::string_view call) {
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  if (is_main != 0) return;
  refuse_call(
      "{} was called from another thread than the one that started MPI, which its thread level "
      "forbids; start MPI with MPI_THREAD_SERIALIZED or more",
      call);
}

}  // namespace distinit::detail
