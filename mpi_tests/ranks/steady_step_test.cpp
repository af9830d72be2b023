#include <cerrno>
#include <cstdlib>
#include <distinit/distinit.hpp>
#include <new>
#include <optional>
#include <vector>

#include "support/buffer.hpp"
#include "support/catch.hpp"
#include "support/job.hpp"

namespace {
thread_local std::size_t allocations_so_far = 0;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations_so_far;
  return std::malloc(bytes + 1);
}
void* operator new(std::size_t bytes) {
  if (void* const memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

// The sums' large buffers come from here.
extern "C" int posix_memalign(void** memptr, std::size_t alignment, std::size_t size) noexcept {
  ++allocations_so_far;
  *memptr = std::aligned_alloc(alignment, (size / alignment + 1) * alignment);
  return *memptr != nullptr ? 0 : ENOMEM;
}

namespace distinit::test {
namespace {

std::size_t allocations_of(const auto& work) {
  const std::size_t before = allocations_so_far;
  work();
  return allocations_so_far - before;
}

TEST_CASE("a buffer that grows counts as an allocation") {
  detail::Buffer buffer;
  CHECK(allocations_of([&] { buffer.room_for<float>(1000); }) == 1);
  CHECK(allocations_of([&] { buffer.room_for<float>(1000); }) == 0);
}

TEST_CASE("only the first steps of a sum allocate") {
  const Context& dist = job();
  const std::size_t count = GENERATE(100, 700001);
  std::vector<float> values(count);
  std::vector<BFloat16> halves(count);
  std::optional<TreeSum<float>> tree;
  CHECK(allocations_of(
            [&] { tree.emplace(dist, 11, count, "a name too long for a short string"); }) > 0);

  const auto step = [&] {
    for (const int leaf : tree->my_leaves()) tree->add(leaf, values);
    tree->finish(values);
    allreduce_sum(dist, values);
    allreduce_sum(dist, halves);
  };
  step();
  step();
  CHECK(allocations_of(step) == 0);
}

}  // namespace
}  // namespace distinit::test
