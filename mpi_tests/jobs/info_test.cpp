#include <nlohmann/json.hpp>

#include "support/catch.hpp"
#include "support/launch.hpp"

namespace distinit::test {
namespace {

TEST_CASE("info --json is one document with the documented fields") {
  const Outcome info = run(mpirun("2") + Words{product_program("distinit"), "info", "--json",
                                               "--seed", "18446744073709551615", "--gpus", "3"},
                           {"LD_LIBRARY_PATH=" + mock_folder("nvml")});
  INFO(info);
  const auto document = nlohmann::json::parse(info.out);
  CHECK(document["format"] == 1);
  CHECK(document["size"] == 2);
  CHECK(document["master_seed"] == "18446744073709551615");
  const auto& first = document["ranks"][0];
  CHECK(first["gpus"][0]["pci_bus_id"] == "0000:3e:00.0");
  CHECK(first["cuda_visible_devices"] == first["gpus"][0]["uuid"]);
  CHECK(!first["cpus"].empty());
  CHECK(first["intra_op_threads"] >= 1);
  const auto& second = document["ranks"][1];
  CHECK(second["seed"] == "0");
  CHECK(second["local_rank"] == 1);
  CHECK(second["local_size"] == 2);
  CHECK(second["node_rank"] == 0);
  CHECK(second["cuda_visible_devices"] == "");
  CHECK(second["warnings"].size() == 1);
}

TEST_CASE("info prints an aligned table") {
  const Outcome info = run({product_program("distinit"), "info", "--seed", "123456"});
  INFO(info);
  const std::size_t header = info.out.find("RANK");
  const std::size_t row = info.out.find('\n', header) + 1;
  CHECK(info.out.find("SEED") - header == info.out.find("123456", row) - row);
}

TEST_CASE("the command has help and a version, and refuses bad usage") {
  const std::string command = product_program("distinit");
  CHECK_THAT(run({command, "--help"}).out, contains("info"));
  CHECK_THAT(run({command, "info", "--help"}).out, contains("--gpu-overflow"));
  CHECK_THAT(run({command, "--version"}).out, contains("distinit 0."));
  CHECK(run({command}).status == 2);
  CHECK(run({command, "infos"}).status == 2);
  CHECK(run({command, "info", "--sed", "1"}).status == 2);
  CHECK(run({command, "info", "--seed", "x"}).status == 2);
}

TEST_CASE("a result that cannot be written is an error with the true cause") {
  const Words arguments = GENERATE(Words{"doctor"}, Words{"info"}, Words{"plan"},
                                   Words{"plan", "--json", "--ranks=20"}, Words{"--help"});
  const Outcome outcome = run(
      Words{"sh", "-c", R"(exec "$@" >/dev/full)", "sh", product_program("distinit")} + arguments);
  INFO(outcome);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, contains("cannot write the result: No space left on device"));
}

}  // namespace
}  // namespace distinit::test
