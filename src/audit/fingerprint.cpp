// The public `fingerprint`, which is xxHash's 128-bit XXH3. Audits compare tensors by it.

#include <fmt/format.h>

#include <distinit/fingerprint.hpp>
#include <new>

#include "audit/hasher.hpp"
#include "audit/xxh3.hpp"

namespace distinit {
namespace detail {
namespace {

void xxh3_update_baseline(void* state, const void* data, std::size_t bytes) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state), data, bytes);
}

}  // namespace

std::span<const Hasher::Kernel> Hasher::kernels() {
  static constexpr std::array<Kernel, 3> all{xxh3_update_avx512, xxh3_update_avx2,
                                             xxh3_update_baseline};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return all;
  if (__builtin_cpu_supports("avx2")) return std::span(all).last(2);
#endif
  return std::span(all).last(1);
}

Hasher::Hasher(Kernel kernel) : kernel_(kernel) {
  static_assert(sizeof(XXH3_state_t) <= sizeof(state_) && alignof(XXH3_state_t) <= 64);
  XXH3_128bits_reset(new (state_.data()) XXH3_state_t{});
}

Fingerprint Hasher::result() const {
  const auto* state = std::launder(reinterpret_cast<const XXH3_state_t*>(state_.data()));
  const XXH128_hash_t hash = XXH3_128bits_digest(state);
  return {.high = hash.high64, .low = hash.low64};
}

}  // namespace detail

std::string Fingerprint::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

Fingerprint fingerprint(std::span<const std::byte> bytes) {
  detail::Hasher hasher;
  hasher.add(bytes);
  return hasher.result();
}

Fingerprint fingerprint(std::span<const TensorView> tensors) {
  detail::Hasher hasher;
  for (const TensorView& tensor : tensors) hasher.add(tensor.data);
  return hasher.result();
}

}  // namespace distinit
