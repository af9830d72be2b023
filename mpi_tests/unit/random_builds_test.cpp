// The values do not depend on how the library or its user is compiled.

#include <string>

#include "support/catch.hpp"
#include "support/launch.hpp"
#include "support/process.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

// A stored format: these must never change.
constexpr std::string_view known_digests = R"(uniform-float 4a1cf4040750a43a
uniform-double 8e278e38ec61aca6
uniform-int ef8ea9df4e4afde5
normal-float f3d9383d9035a07a
normal-double 121467e57edc442d
truncated-float 3412f65fa668f696
truncated-double 32ed29f9947c3b79
bernoulli 1bf828fdc475cd71
shuffle 7bf14ccef97cda87
sampler d7a30071b81aec8b
)";

std::string installed_compiler(const Words& names) {
  for (const std::string& name : names) {
    if (run({"env", name, "--version"}).status == 0) return name;
  }
  skip(names.front() + " is not installed");
}

std::string clang_compiler() { return installed_compiler({"clang++-22", "clang++"}); }

/// Builds print_draws with `command`, against the library, and returns what it prints.
std::string digests_from(const Words& command) {
  const ScratchFolder scratch;
  const std::string program = scratch.path("print_draws");
  const Outcome built =
      run(command + Words{"-std=c++20", "-I" + source_path("include"),
                          source_path("mpi_tests/programs/print_draws.cpp"), "-o", program,
                          build_path("lib/libdistinit.so"), "-Wl,-rpath," + build_path("lib")});
  INFO(built);
  REQUIRE(built.status == 0);
  return run({program}).out;
}

/// The same with the library's drawing code compiled into the program, where it takes precedence.
std::string digests_with_own_copy(Words command) {
  for (const std::string name : {"distributions", "fill", "sampler", "stream"}) {
    command = command + Words{"-include", source_path("src/random/" + name + ".cpp")};
  }
  return digests_from(command + Words{"-I" + source_path("src"), "-Wl,--no-as-needed", "-lfmt"});
}

TEST_CASE("this build gives the known digests") {
  CHECK(run({test_program("print_draws")}).out == known_digests);
}

// A sanitized library can be linked only into a program that is built the same way.
#if !defined(DISTINIT_SANITIZED) && !defined(__SANITIZE_THREAD__)

TEST_CASE("a user's compiler and flags change no value") {
  CHECK(digests_from({clang_compiler(), "-O3", "-march=native", "-ffast-math"}) == known_digests);
}

TEST_CASE("the drawing code gives the same values under Clang") {
  CHECK(digests_with_own_copy({clang_compiler(), "-O2", "-march=native", "-ffp-contract=off"}) ==
        known_digests);
}

TEST_CASE("the drawing code gives the same values at any optimization", "[long]") {
  const std::string gcc = installed_compiler({"g++"});
  CHECK(digests_with_own_copy({gcc, "-O0", "-ffp-contract=off"}) == known_digests);
  CHECK(digests_with_own_copy({gcc, "-O3", "-march=native", "-ffp-contract=off"}) == known_digests);
  CHECK(digests_from({gcc, "-O3", "-march=native", "-ffast-math"}) == known_digests);
  // The control: arithmetic that the library's own flags forbid does show.
  const std::string careless = digests_with_own_copy({gcc, "-O3", "-march=native", "-ffast-math"});
  CHECK(careless.size() == known_digests.size());
  CHECK(careless != known_digests);
}

#endif

}  // namespace
}  // namespace distinit::test
