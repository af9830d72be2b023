#include "transport/control_messages.hpp"

namespace distinit::detail {

void ControlMessages::send(const Message& message) {
  Outgoing& sent = outgoing_.emplace_back(Outgoing{message.bytes.substr(0, longest)});
  MPI_Isend(sent.bytes.data(), static_cast<int>(sent.bytes.size()), MPI_BYTE, message.peer, tag_,
            comm_, &sent.request);
}

std::optional<ControlMessages::Message> ControlMessages::receive() {
  int has_come = 0;
  MPI_Status status;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag_, comm_, &has_come, &status) != MPI_SUCCESS || has_come == 0)
    return std::nullopt;
  int size = 0;
  MPI_Get_count(&status, MPI_BYTE, &size);
  Message message{status.MPI_SOURCE, std::string(size, '\0')};
  if (MPI_Recv(message.bytes.data(), size, MPI_BYTE, message.peer, tag_, comm_,
               MPI_STATUS_IGNORE) != MPI_SUCCESS)
    return std::nullopt;
  return message;
}

bool ControlMessages::flush() {
  outgoing_.remove_if([](Outgoing& sent) {
    int is_done = 0;
    return MPI_Test(&sent.request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done != 0;
  });
  return outgoing_.empty();
}

}  // namespace distinit::detail
