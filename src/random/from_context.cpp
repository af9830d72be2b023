// The constructors that take the master seed from a `Context`. They are apart from their classes,
// so that the rest of this folder builds without MPI.

#include <distinit/context.hpp>
#include <distinit/random.hpp>
#include <distinit/sampler.hpp>

namespace distinit {

RandomStream::RandomStream(const Context& dist, std::string_view purpose) noexcept
    : RandomStream(dist.master_seed(), purpose) {}

Sampler::Sampler(const Context& dist, const SamplerOptions& options)
    : Sampler(dist.master_seed(), options) {}

}  // namespace distinit
