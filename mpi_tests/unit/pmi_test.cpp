#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <sstream>

#include "bootstrap/pmi_relay.hpp"
#include "bootstrap/pmi_server_thread.hpp"
#include "bootstrap/torch_job.hpp"
#include "support/entropy.hpp"
#include "support/immortal.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

using namespace detail;
using Lines = std::vector<std::string>;

/// A server in which client N is rank N.
struct ServedJob {
  explicit ServedJob(int job_size) : size(job_size) {}

  bool join(int rank) {
    server.connect(rank, "key");
    return server.receive(
        rank, fmt::format("cmd=join key=key rank={0} size={1} machine=m{2} host=h{0}", rank, size,
                          rank / 2));
  }

  void start() {
    for (int rank = 0; rank < size; ++rank) REQUIRE(join(rank));
    static_cast<void>(replies());
  }

  /// Each as "CLIENT LINE".
  Lines replies() {
    Lines lines;
    for (const auto& [client, line] : server.take_replies())
      lines.push_back(fmt::format("{} {}", client, line));
    return lines;
  }

  Lines ask(int rank, const std::string& line) {
    REQUIRE(server.receive(rank, line));
    return replies();
  }

  int size;
  PmiServer server{size, "job"};
};

TEST_CASE("a PMI message has a command, and its value may hold blanks") {
  const auto message = PmiMessage::parse("cmd=put  key=a stray value=b c=d").value();
  CHECK(message.command() == "put");
  CHECK(message.text("key") == "a");
  CHECK(message.text("value") == "b c=d");
  CHECK(message.text("c").empty());
  for (const char* line : {"", "cmd=", "key=a cmd=get", "GET / HTTP/1.1"})
    CHECK(!PmiMessage::parse(line));
}

TEST_CASE("lines are the same however the stream is cut, up to their limit") {
  check_property([] {
    const auto lines =
        *rc::gen::container<Lines>(rc::gen::container<std::string>(rc::gen::inRange('a', 'z')));
    std::string stream;
    for (const std::string& line : lines) stream += line + '\n';
    LineBuffer buffer;
    Lines found;
    for (std::size_t at = 0, step = 0; at < stream.size(); at += step) {
      step = pick<std::size_t>(1, 50);
      buffer.append(stream.substr(at, step));
      while (auto line = buffer.take_line()) found.push_back(*line);
    }
    RC_ASSERT(found == lines);
  });
  LineBuffer buffer;
  buffer.append(std::string(longest_pmi_line, 'x'));
  CHECK(!buffer.has_overflowed());
  buffer.append("x\n");
  CHECK((buffer.has_overflowed() && !buffer.take_line()));
}

/// Reads a mapping as MPICH does, which repeats the blocks until all ranks have a node.
std::vector<int> nodes_in(const std::string& mapping, std::size_t size) {
  std::vector<int> nodes;
  while (nodes.size() < size) {
    for (auto at = mapping.find(",("); at != std::string::npos; at = mapping.find(",(", at + 1)) {
      std::istringstream block(mapping.substr(at + 2));
      int first = 0;
      int count = 0;
      int ranks = 0;
      char comma = 0;
      block >> first >> comma >> count >> comma >> ranks;
      for (int node = first; node < first + count; ++node) nodes.insert(nodes.end(), ranks, node);
    }
  }
  nodes.resize(size);
  return nodes;
}

TEST_CASE("the process mapping puts exactly the ranks of one machine on one node") {
  CHECK(process_mapping(Lines{"a", "a", "b", "b", "c"}) == "(vector,(0,2,2),(2,1,1))");
  CHECK(process_mapping(Lines{"a", "b", "a", "b", "a"}) == "(vector,(0,2,1))");
  check_property([] {
    Lines machines(pick<std::size_t>(1, 20));
    for (std::string& machine : machines) machine = std::to_string(pick(0, 4));
    const std::vector<int> nodes = nodes_in(process_mapping(machines), machines.size());
    for (std::size_t a = 0; a < nodes.size(); ++a) {
      for (std::size_t b = 0; b < a; ++b)
        RC_ASSERT((nodes[a] == nodes[b]) == (machines[a] == machines[b]));
    }
  });
}

TEST_CASE("the server says who is missing, and welcomes rank 0 last") {
  ServedJob job(3);
  REQUIRE(job.join(1));
  CHECK(job.replies() == Lines{"1 cmd=distinit version=1", "1 cmd=waiting missing=0,2"});
  REQUIRE(job.join(0));
  static_cast<void>(job.replies());
  job.server.announce_missing();
  CHECK(job.replies() == Lines{"1 cmd=waiting missing=2", "0 cmd=waiting missing=2"});
  REQUIRE(job.join(2));
  CHECK(job.replies() == Lines{"2 cmd=distinit version=1", "2 cmd=welcome machines=2",
                               "1 cmd=welcome machines=2", "0 cmd=welcome machines=2"});
}

TEST_CASE("the server refuses a client that is no missing rank of this job") {
  const auto [line, answer] = GENERATE(table<std::string, std::string>(
      {{"cmd=join key=other rank=1 size=2", "9 cmd=refused reason=key"},
       {"cmd=join rank=1 size=2", "9 cmd=refused reason=key"},
       {"cmd=join key=key rank=1 size=3", "9 cmd=refused reason=size size=2"},
       {"cmd=join key=key rank=0 size=2", "9 cmd=refused reason=rank"},
       {"cmd=join key=key rank=2 size=2", "9 cmd=refused reason=rank"},
       {"cmd=get key=a", "9 cmd=distinit version=1"}}));
  ServedJob job(2);
  REQUIRE(job.join(0));
  job.server.connect(9, "key");
  CHECK(!job.server.receive(9, line));
  CHECK(job.replies().back() == answer);
  job.server.disconnect(9);
  CHECK(job.join(1));
  CHECK(job.replies().back() == "0 cmd=welcome machines=1");
}

TEST_CASE("the server stores a bounded amount, and a missing key fails at once") {
  ServedJob job(2);
  job.start();
  CHECK(job.ask(1, "cmd=get key=a") == Lines{"1 cmd=get_result rc=-1 msg=key_not_found"});
  CHECK(job.ask(0, "cmd=put key=a value=b") == Lines{"0 cmd=put_result rc=0"});
  CHECK(job.ask(1, "cmd=get key=a") == Lines{"1 cmd=get_result rc=0 value=b"});
  int stored = 0;
  const std::string value(1000, 'x');
  while (job.ask(0, fmt::format("cmd=put key={} value={}", stored, value))[0].ends_with("rc=0"))
    REQUIRE(++stored < 2000);
  CHECK(stored > 500);
}

TEST_CASE("a rank may exit only after the last meeting, and not while a barrier needs it") {
  ServedJob job(3);
  job.start();
  const Lines failure{"2 cmd=failed rank=1 host=h1", "0 cmd=failed rank=1 host=h1"};
  SECTION("before the meeting") {
    job.server.disconnect(1);
    CHECK(job.replies() == failure);
  }
  SECTION("after it") {
    CHECK(job.ask(2, "cmd=leave") == Lines{"2 cmd=ending", "1 cmd=ending", "0 cmd=ending"});
    job.server.disconnect(1);
    CHECK(job.replies().empty());
    CHECK(job.ask(0, "cmd=barrier_in") == failure);
  }
}

TEST_CASE("a relay reports the end of another rank, through real sockets and threads") {
  const std::string name = fmt::format("distinit-test-{}", random_bits());
  // Their threads outlive the test.
  auto& server = immortal<std::optional<PmiServerThread>>();
  auto& relay = immortal<std::optional<PmiRelay>>();
  static auto& lost = immortal<std::promise<int>>();
  server.emplace(2, Socket::listen_locally(name), [](const std::string&) { std::abort(); });
  CHECK(!Socket::listen_locally(name));

  const auto join = [&](int rank) {
    Socket socket = Socket::connect_locally(name);
    REQUIRE(socket.receive_line() == pmi_server_greeting);
    REQUIRE(socket.send_line(fmt::format("cmd=join rank={} size=2", rank)));
    return socket;
  };
  Socket first = join(0);
  const std::string answer = first.receive_line().value();
  relay.emplace(std::move(first), answer,
                PmiRelay::Handlers{.on_rank_lost =
                                       [](int rank, const std::string& /*host*/) {
                                         lost.set_value(rank);
                                         for (;;) pause();
                                       },
                                   .on_abort = [](int /*status*/) { std::abort(); }});
  std::future<int> lost_rank = lost.get_future();
  {
    const Socket second = join(1);
    CHECK(relay->wait_for_welcome(std::chrono::seconds(60)));
    CHECK(lost_rank.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout);
  }
  REQUIRE(lost_rank.wait_for(std::chrono::seconds(60)) == std::future_status::ready);
  CHECK(lost_rank.get() == 1);
}

// UndefinedBehaviorSanitizer opens a pipe to check a virtual call, and reports a fault if it
// cannot.
#ifndef DISTINIT_SANITIZED
/// While it lives, this process can open no further file or socket.
class NoDescriptorsLeft {
 public:
  NoDescriptorsLeft() {
    getrlimit(RLIMIT_NOFILE, &usual_);
    const rlimit none{.rlim_cur = 0, .rlim_max = usual_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
  }
  NoDescriptorsLeft(const NoDescriptorsLeft&) = delete;
  NoDescriptorsLeft& operator=(const NoDescriptorsLeft&) = delete;
  ~NoDescriptorsLeft() { setrlimit(RLIMIT_NOFILE, &usual_); }

 private:
  rlimit usual_{};
};

TEST_CASE("a rank without file descriptors names that cause, however it opens a socket") {
  const auto without_descriptors = [](const auto& open) {
    const NoDescriptorsLeft limit;
    return open();
  };
  const auto cause = contains("Too many open files; raise ulimit -n");
  CHECK_THROWS_WITH(without_descriptors([] { return Socket::listen_on_port(0); }), cause);
  CHECK_THROWS_WITH(without_descriptors([] { return Socket::connect_to("127.0.0.1", 0); }), cause);
  CHECK_THROWS_WITH(without_descriptors([] { return Socket::connect_to("localhost", 0); }), cause);
  CHECK_THROWS_WITH(without_descriptors([] { return Socket::listen_locally("unused"); }), cause);
  CHECK_THROWS_WITH(without_descriptors([] { return Socket::connect_locally("unused"); }), cause);
  // With descriptors, an absent peer is no error, since the caller tries again.
  CHECK(!Socket::connect_to("127.0.0.1", 0));
}
#endif

TEST_CASE("torchrun's variables tell one host from several, and one job from another") {
  const auto job_with = [](Environment environment) {
    environment.insert({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_PORT", "29500"}});
    return read_torch_job(environment);
  };
  CHECK(job_with({}).is_on_one_host);
  CHECK(job_with({{"MASTER_ADDR", " LocalHost\r"}}).is_on_one_host);
  CHECK(job_with({{"MASTER_ADDR", "node0"}, {"LOCAL_WORLD_SIZE", "4"}}).is_on_one_host);
  CHECK(!job_with({{"MASTER_ADDR", "node0"}}).is_on_one_host);
  CHECK(!job_with({{"MASTER_ADDR", "localhost"}, {"LOCAL_WORLD_SIZE", "2"}}).is_on_one_host);
  CHECK_THROWS_WITH(job_with({{"LOCAL_WORLD_SIZE", "2"}}), contains("set MASTER_ADDR"));

  const TorchJob job = job_with({{"MASTER_ADDR", "node0"}});
  CHECK(job.key == job_with({{"MASTER_ADDR", "localhost"}, {"RANK", "0"}}).key);
  CHECK(job.local_name != job_with({{"MASTER_ADDR", "node1"}}).local_name);
  for (const char* name : {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "DISTINIT_JOB_SECRET"}) {
    const TorchJob other = job_with({{"MASTER_ADDR", "node0"}, {name, "1234"}});
    CHECK((other.key != job.key && other.local_name != job.local_name));
  }
}

}  // namespace
}  // namespace distinit::test
