#include "bootstrap/pmi_relay.hpp"

#include <poll.h>

#include <array>
#include <tuple>

#include "support/helper_thread.hpp"
#include "support/text.hpp"

namespace distinit::detail {

PmiRelay::PmiRelay(Socket server, const std::string& first_answer, Handlers handlers)
    : handlers_(std::move(handlers)), server_(std::move(server)) {
  std::tie(own_end_, mpi_end_) = Socket::make_pair();
  static_cast<void>(start_detached([this, first_answer] {
    pass_to_mpi(first_answer);
    relay();
  }));
}

bool PmiRelay::wait_for_welcome(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, limit, [&] { return is_welcomed_; });
}

std::vector<int> PmiRelay::missing_ranks() {
  const std::scoped_lock lock(mutex_);
  return missing_;
}

void PmiRelay::leave() {
  std::unique_lock lock(mutex_);
  if (is_ending_ || !server_.send_line("cmd=leave")) return;
  changed_.wait_for(lock, socket_patience, [&] { return is_ending_; });
}

void PmiRelay::relay() {
  while (is_connected_ || own_end_) {
    while (const auto line = server_.lines().take_line()) pass_to_mpi(*line);
    while (const auto line = own_end_.lines().take_line()) pass_to_server(*line);

    std::array requests{pollfd{is_connected_ ? server_.descriptor() : -1, POLLIN, 0},
                        pollfd{own_end_.descriptor(), POLLIN, 0}};
    poll(requests.data(), requests.size(), -1);
    if (requests[0].revents != 0 && !server_.read_available()) lose_server();
    if (requests[1].revents != 0 && !own_end_.read_available()) own_end_ = {};
  }
}

void PmiRelay::pass_to_server(const std::string& line) {
  const PmiMessage request = PmiMessage::parse(line).value_or(PmiMessage());
  if (request.command() == "abort")
    return handlers_.on_abort(request.number("exitcode").value_or(1));
  if (request.command() == "finalize") {
    static_cast<void>(own_end_.send_line("cmd=finalize_ack rc=0"));
    return;
  }
  awaits_answer_ = true;
  // If the send fails, the next read finds the end of the stream.
  static_cast<void>(server_.send_line(line));
  if (!is_connected_) lose_server();
}

void PmiRelay::pass_to_mpi(const std::string& line) {
  const PmiMessage message = PmiMessage::parse(line).value_or(PmiMessage());
  if (message.command() == "failed") {
    return handlers_.on_rank_lost(message.number("rank").value_or(0),
                                  std::string(message.text("host")));
  }
  const std::scoped_lock lock(mutex_);
  if (message.command() == "waiting") {
    missing_.clear();
    for (const std::string_view rank : split(message.text("missing"), ','))
      missing_.push_back(parse_number<int>(rank).value_or(0));
  } else if (message.command() == "welcome") {
    missing_.clear();
    is_welcomed_ = true;
    is_on_one_machine_ = message.number("machines") == 1;
  } else if (message.command() == "ending") {
    is_ending_ = true;
  } else {
    awaits_answer_ = false;
    static_cast<void>(own_end_.send_line(line));
    return;
  }
  changed_.notify_all();
}

void PmiRelay::lose_server() {
  is_connected_ = false;
  // Only this thread writes `is_ending_`.
  if (!is_ending_ || awaits_answer_) handlers_.on_rank_lost(0, "");
}

}  // namespace distinit::detail
