#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "bootstrap/pmi_message.hpp"

namespace distinit::detail {

/// The first line that the server sends. Its number changes whenever distinit's messages do.
inline constexpr std::string_view pmi_server_greeting = "cmd=distinit version=1";

/// The part of an MPI launcher that torchrun lacks: a key-value store and a barrier for MPICH, and
/// a watch over the ranks. This class is only the state machine. `PmiServerThread` gives it the
/// lines that clients send, and sends its replies.
///
/// distinit adds these messages to those of PMI-1:
///
/// | Command | From | Meaning |
/// |---|---|---|
/// | `join` | rank | gives the job's key, the rank, the job's size and the rank's host |
/// | `refused` | server | the `reason` is `key`, `size` or `rank` |
/// | `waiting` | server | lists the ranks that have not joined |
/// | `welcome` | server | all ranks have joined, on this many `machines`, so MPI may start |
/// | `leave` | rank | all ranks have met for the last time |
/// | `ending` | server | some rank has sent `leave`, so ranks may exit now |
/// | `failed` | server | names a rank that has ended too early |
class PmiServer {
 public:
  /// Identifies a connection. A number may be used again after `disconnect`.
  using Client = int;

  struct Reply {
    Client client;
    std::string line;
  };

  /// `name` tells this job from others on the same hosts.
  PmiServer(int size, std::string name);

  /// The client can join only with `required_key`, unless that is empty.
  void connect(Client client, std::string required_key);
  /// Returns false if the client must be disconnected, after the replies have been sent.
  [[nodiscard]] bool receive(Client client, std::string_view line);
  void disconnect(Client client);

  /// Tells the ranks who is still missing, if that has changed.
  void announce_missing();

  /// Rank 0 comes last in a message to all, since the server ends with that rank's process.
  [[nodiscard]] std::vector<Reply> take_replies();

  [[nodiscard]] bool has_joined(Client client) const { return rank_of_.contains(client); }
  [[nodiscard]] bool is_waiting_for_ranks() const { return stage_ == Stage::joining; }
  [[nodiscard]] bool is_over() const { return stage_ >= Stage::ending; }

 private:
  enum class Stage { joining, running, ending, failed };

  struct Member {
    /// Empty once the rank has disconnected.
    std::optional<Client> client;
    std::string host;
    /// Equal for ranks that can share memory.
    std::string machine;
    std::size_t stored_bytes = 0;
  };

  bool join(Client client, const PmiMessage& request);
  void welcome_all();
  bool serve(int rank, const PmiMessage& request);
  bool put(Member& member, const PmiMessage& request);
  void enter_barrier(int rank);
  void fail_for(int rank);
  [[nodiscard]] std::string missing_line() const;
  void send_to_all(const std::string& line);

  int size_;
  std::string name_;
  Stage stage_ = Stage::joining;
  std::map<Client, std::string> required_keys_;
  std::map<Client, int> rank_of_;
  std::map<int, Member> members_;
  std::size_t announced_members_ = 0;
  std::map<std::string, std::string, std::less<>> store_;
  std::set<int> in_barrier_;
  std::optional<int> first_to_exit_;
  std::vector<Reply> replies_;
};

/// The value of `PMI_process_mapping`, which tells MPICH the machine of each rank.
[[nodiscard]] std::string process_mapping(std::span<const std::string> machine_of_rank);

}  // namespace distinit::detail
