#include "transport/control_messages.hpp"

#include <algorithm>
#include <cstring>

#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

/// A message starts with its kind and its number.
constexpr std::size_t control_header_bytes = 1 + sizeof(std::uint64_t);

}  // namespace

void ControlMessages::send(const Message& message) {
  const InMpiCall in_mpi;
  Outgoing& sent =
      outgoing_.emplace_back(Outgoing{std::string(control_header_bytes, message.kind)});
  std::memcpy(&sent.bytes[1], &message.number, sizeof message.number);
  sent.bytes.append(message.text, 0, longest_text);
  MPI_Isend(sent.bytes.data(), static_cast<int>(sent.bytes.size()), MPI_BYTE, message.peer, tag_,
            comm_, &sent.request);
}

std::optional<ControlMessages::Message> ControlMessages::receive() {
  const InMpiCall in_mpi;
  int has_come = 0;
  MPI_Status status;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag_, comm_, &has_come, &status) != MPI_SUCCESS || has_come == 0)
    return std::nullopt;
  int size = 0;
  MPI_Get_count(&status, MPI_BYTE, &size);
  std::string bytes(std::max<std::size_t>(size, control_header_bytes), '\0');
  if (MPI_Recv(bytes.data(), size, MPI_BYTE, status.MPI_SOURCE, tag_, comm_, MPI_STATUS_IGNORE) !=
      MPI_SUCCESS)
    return std::nullopt;
  Message message{status.MPI_SOURCE, bytes[0], 0, bytes.substr(control_header_bytes)};
  std::memcpy(&message.number, &bytes[1], sizeof message.number);
  return message;
}

bool ControlMessages::flush() {
  const InMpiCall in_mpi;
  outgoing_.remove_if([](Outgoing& sent) {
    int is_done = 0;
    return MPI_Test(&sent.request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done != 0;
  });
  return outgoing_.empty();
}

void ControlMessages::drain() {
  flush();
  while (receive()) {
  }
}

}  // namespace distinit::detail
