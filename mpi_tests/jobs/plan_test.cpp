#include <fmt/format.h>

#include "facts/processor.hpp"
#include "support/commands.hpp"
#include "support/scratch.hpp"
#include "support/topology_xml.hpp"

namespace distinit::test {
namespace {

const std::string stored_job = "mpi_tests/jobs/saved_job_format_1.json";

std::string with_replaced(std::string text, std::string_view from, std::string_view to) {
  REQUIRE(text.find(from) != std::string::npos);
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

TEST_CASE("plan draws a saved machine, and gives its reasons") {
  const ScratchFolder folder;
  const std::string xml = MachineShape{.gpus_per_socket = 2}.xml();
  const Words forms{xml, "\xEF\xBB\xBF\r\n" + with_replaced(xml, "\n", " \r\n\r\n"),
                    xml.substr(0, xml.size() - 1)};
  const std::string& as_saved = forms[GENERATE(0, 1, 2)];
  const Outcome plan = run_distinit({},
                                    {"plan", "--topology", folder.write("node7.xml", as_saved),
                                     "--ranks", "3", "--bind", "cores"},
                                    {"CUDA_VISIBLE_DEVICES=3,2,0"});
  CHECK(plan.out == R"(3 ranks on 1 host

node7
├─ NUMA 0  4 cores  [2222]
│  ├─ GPU 0000:3b:00.0  rank 2  cpus 0-3,8-11   threads 4+2
│  └─ GPU 0000:3c:00.0  unused
└─ NUMA 1  4 cores  [0011]
   ├─ GPU 0000:3d:00.0  rank 1  cpus 6-7,14-15  threads 2+1
   └─ GPU 0000:3e:00.0  rank 0  cpus 4-5,12-13  threads 2+1

GPUs     ranks 0-2: the first of its 3 GPUs that no other rank needs
CPUs     ranks 0-1: 2 cores of NUMA node 1, next to its GPU
         rank 2: 4 cores of NUMA node 0, next to its GPU
Threads  ranks 0-1: its share of 2 cores
         rank 2: its share of 4 cores
)");
}

TEST_CASE("plan warns of a rank that gets only the efficiency cores of a saved machine") {
  const auto [name, value, warnings] = GENERATE(table<std::string, std::string, std::size_t>(
      {{"CoreType", "IntelAtom", 1}, {"LinuxCapacity", "400", 1}, {"LinuxCapacity", "1000", 0}}));
  const std::string kind = fmt::format(
      "<cpukind cpuset=\"0xc\">\n<info name=\"{}\" value=\"{}\"/>\n</cpukind>\n</topology>", name,
      value);
  const ScratchFolder folder;
  const std::string xml = MachineShape{1, 4, 1, 2}.xml();
  const std::string path = folder.write("hybrid.xml", with_replaced(xml, "</topology>", kind));
  const Outcome plan = run_distinit({}, {"plan", "--topology", path, "--bind", "cores"});
  CHECK(occurrences(plan.out + plan.err, "CPUs 2-3 are efficiency cores") == warnings);
}

TEST_CASE("plan says of this machine and of a saved job what the job itself says") {
  const Words options{"--json", "--seed=7", "--bind=cores", "--gpus=2,0"};
  const Outcome job = run_distinit(mpirun("3"), Words{"info"} + options);
  const ScratchFolder folder;
  const Words replay{"plan", "--json", "--facts", folder.write("job.json", job.out)};
  CHECK(run_distinit({}, replay, {"MOCK_GPUS=0"}).out == job.out);
  CHECK(run_distinit({}, replay + Words{"--gpu-overflow=share"}).out != job.out);
  CHECK(run_distinit({}, Words{"plan", "--ranks=3", "--bind=cores", "--gpus=2,0"}).out ==
        run_distinit({}, {"plan", "--facts", folder.path("job.json")}).out);
}

TEST_CASE("plan counts a rank for each GPU that may be used, and reads numbers as decimal") {
  CHECK(run_distinit({}, {"plan", "--gpus", "2,3"}).out.starts_with("2 ranks"));
  CHECK(run_distinit({}, {"plan", "--ranks", "010"}).out.starts_with("10 ranks"));
}

TEST_CASE("with a broken NVML, the program is not blamed for starting CUDA") {
  CHECK_THAT(run_distinit({}, {"info", "--gpus", "1"}, {"MOCK_NVML_ERROR=18"}).err,
             contains("CUDA was started to count the GPUs"));
}

TEST_CASE("a job saved in format 1 still opens") {
  const Outcome plan = run_distinit({}, {"plan", "--facts", source_path(stored_job)});
  INFO(plan);
  CHECK_THAT(plan.out, contains("3 ranks on 2 hosts"));
  CHECK_THAT(plan.out, contains("GPU 0000:3c:00.0 Mock GPU  rank 0  cpus 1"));
  CHECK_THAT(plan.out, contains("GPU 0000:3b:00.0 Mock GPU  rank 1  cpus 0"));
  CHECK_THAT(run_distinit({}, {"plan", "--json", "--facts", source_path(stored_job)}).out,
             contains(R"("seed": "44")"));
}

TEST_CASE("a missing or malformed file is an error, never a look at this machine") {
  const ScratchFolder folder;
  const auto refusal = [&](const char* flag, const std::string& path) {
    const Outcome plan = run_distinit({}, {"plan", flag, path}, {}, 2);
    CHECK(plan.out.empty());
    CHECK_THAT(plan.err, contains(path));
    return plan.err;
  };
  for (const char* flag : {"--topology", "--facts"}) {
    CHECK_THAT(refusal(flag, folder.path("missing")), contains("No such file"));
    CHECK_THAT(refusal(flag, folder.path()), contains("directory"));
    CHECK_THAT(refusal(flag, "/dev/zero"), contains("UTF-8"));
    for (const char* text : {"", "hello", "<html></html>", "[]", "{}"}) {
      refusal(flag, folder.write("bad", text));
    }
    run_distinit({}, {"plan", flag, ""}, {}, 2);
  }

  const std::string xml = MachineShape{}.xml();
  for (const std::string& text :
       {xml.substr(0, xml.size() / 2), with_replaced(xml, "\"2.0\"", "\"9.0\""),
        with_replaced(xml, "complete_cpuset", "x"), with_replaced(xml, "nodeset", "x")}) {
    CHECK_THAT(refusal("--topology", folder.write("bad", text)), contains("lstopo"));
  }

  const std::string job = read_file(source_path(stored_job));
  const auto edited = [&](std::string_view from, std::string_view to) {
    return refusal("--facts", folder.write("bad", with_replaced(job, from, to)));
  };
  CHECK_THAT(edited(R"("format":1)", R"("format":2)"), contains("knows only 1"));
  CHECK_THAT(edited(R"("node_rank":1)", R"("node_rank":-1)"), contains("rank 2: its node_rank"));
  CHECK_THAT(edited(R"("cpus":[0,1])", R"("cpus":[1,0])"), contains("ascending"));
  CHECK_THAT(edited(R"("cpus":[0,1])", R"("cpus":"all")"), contains("rank 0"));
  CHECK_THAT(edited(R"("value":"cores")", R"("value":"x")"), contains("bind cannot be 'x'"));
  CHECK_THAT(edited(R"("facts")", R"("other")"), contains("facts"));
  CHECK_THAT(refusal("--facts", folder.write("bad", std::string(100000, '['))), contains("nested"));
}

TEST_CASE("plan refuses what start-up would refuse") {
  CHECK_THAT(run_distinit({}, {"plan", "--ranks=5", "--gpu-overflow=error"}, {}, 2).err,
             contains("5 ranks but 4 GPUs"));
  CHECK_THAT(run_distinit({}, {"plan", "--ranks=0"}, {}, 2).err, contains("--ranks cannot be 0"));
  CHECK_THAT(run_distinit({}, {"plan", "--bind=all"}, {}, 2).err, contains("none or cores"));
  CHECK_THAT(run_distinit({}, {"plan"}, {"HWLOC_XMLFILE=/no/such.xml"}, 2).err,
             contains("HWLOC_XMLFILE"));
  run_distinit({}, {"plan", "--ranks=2", "--facts", source_path(stored_job)}, {}, 2);
}

TEST_CASE("bind=cores moves every thread next to the physical GPU") {
  // Two of this machine's CPUs play the two sockets.
  const std::vector<int> cpus = detail::allowed_cpus();
  if (cpus.size() < 2 || cpus[1] != cpus[0] + 1) skip("binding needs two neighbouring CPUs");
  const ScratchFolder folder;
  const std::string xml = folder.write("node.xml", MachineShape{2, 1, 1, 4, cpus[0]}.xml());
  const Words machine{"env", "HWLOC_XMLFILE=" + xml, "LD_LIBRARY_PATH=" + mock_folder("nvml"),
                      "MOCK_GPUS=8", "CUDA_VISIBLE_DEVICES=4,0"};
  const std::string swapped = fmt::format("{} {}", cpus[1], cpus[0]);

  const Words program{test_program("bound_threads")};
  const Outcome job = run(mpirun("2") + machine + program + Words{"--bind=cores"});
  INFO(job);
  CHECK(column(job, "planned") == swapped);
  CHECK(column(job, "main") == swapped);
  CHECK(column(job, "older") == swapped);
  CHECK(column(run(mpirun("2") + machine + program), "older") != swapped);

  const Words show{
      "--", "sh", "-c",
      "echo rank=${OMPI_COMM_WORLD_RANK-$PMI_RANK} cpus=$(taskset -cp $$ | cut -d' ' -f6)"};
  for (const Words& mode : {Words{"exec"}, Words{"exec", "--mpi-program"}}) {
    CHECK(column(run_distinit(mpirun("2") + machine, mode + Words{"--bind=cores"} + show),
                 "cpus") == swapped);
  }
}

}  // namespace
}  // namespace distinit::test
