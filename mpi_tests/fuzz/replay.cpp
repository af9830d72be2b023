// Stands in for libFuzzer's main() in an ordinary build: runs the target on the files of a folder.

#include <cstdint>
#include <filesystem>

#include "support/scratch.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test.
  int inputs = 0;
  for (const auto& file : std::filesystem::directory_iterator(argv[argc - 1])) {
    const std::string input = distinit::test::read_file(file.path());
    LLVMFuzzerTestOneInput(reinterpret_cast<const std::uint8_t*>(input.data()), input.size());
    ++inputs;
  }
  return inputs > 0 ? 0 : 1;
}
