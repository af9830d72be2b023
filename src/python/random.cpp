// The Python bindings of `RandomStream` and `Sampler`. The package `distinit` wraps them.

#include <algorithm>
#include <distinit/sampler.hpp>
#include <numeric>

#include "python/array.hpp"

namespace distinit::python {
namespace {

constexpr Role filled_role = "the array to fill";

/// Reserves the next `count` draws, and returns a stream that makes them. It runs under the GIL, so
/// two threads never get the same draws.
RandomStream take_draws(RandomStream& stream, std::size_t count) {
  const RandomStream taken = stream;
  stream.discard(count);
  return taken;
}

template <class Distribution>
void fill_from(RandomStream& stream, std::span<typename Distribution::value_type> values,
               const Distribution& distribution) {
  RandomStream draws = take_draws(stream, values.size());
  const GilReleased released;
  draws.fill(values, distribution);
}

template <template <class> class Distribution, class... Parameters>
void fill_real(RandomStream& stream, nb::handle out, Parameters... parameters) {
  const Array array(out, filled_role, Access::write);
  if (array.dtype() == DType::float64) {
    return fill_from(stream, array.elements<double>(), Distribution<double>(parameters...));
  }
  fill_from(stream, array.elements<float>(),
            Distribution<float>(static_cast<float>(parameters)...));
}

void fill_integers(RandomStream& stream, nb::handle out, std::int64_t low, std::int64_t high) {
  const Array array(out, filled_role, Access::write);
  fill_from(stream, array.elements<std::int64_t>(), UniformInt(low, high));
}

void fill_bernoulli(RandomStream& stream, nb::handle out, double probability) {
  const Array array(out, filled_role, Access::write);
  if (array.dtype() != DType::boolean) array.require(DType::uint8);
  fill_from(stream, {static_cast<std::uint8_t*>(array.data()), array.size()},
            Bernoulli(probability));
}

/// Fills `out` with the low 32 bits of each draw, for the state of a Mersenne twister.
void fill_words(RandomStream& stream, nb::handle out) {
  const Array array(out, filled_role, Access::write);
  std::ranges::generate(array.elements<std::int64_t>(),
                        [&] { return static_cast<std::uint32_t>(stream()); });
}

std::vector<std::int64_t> permutation(RandomStream& stream, std::size_t count) {
  std::vector<std::int64_t> order(count);
  RandomStream draws = take_draws(stream, count);
  const GilReleased released;
  std::iota(order.begin(), order.end(), 0);
  draws.shuffle(order);
  return order;
}

}  // namespace

void bind_random(nb::module_& module) {
  nb::class_<RandomStream>(module, "RandomStream")
      .def(nb::init<std::uint64_t, std::string_view>())
      .def("for_leaf", &RandomStream::for_leaf)
      .def("for_sample", &RandomStream::for_sample)
      .def("for_seed", &RandomStream::for_seed)
      .def("for_rank", &RandomStream::for_rank)
      .def_prop_rw("position", &RandomStream::position, &RandomStream::seek)
      .def("bits", &RandomStream::operator())
      .def("fill_uniform", fill_real<Uniform, double, double>)
      .def("fill_normal", fill_real<Normal, double, double>)
      .def("fill_truncated_normal", fill_real<TruncatedNormal, double, double>)
      .def("fill_bounded_normal", fill_real<TruncatedNormal, double, double, double, double>)
      .def("fill_integers", fill_integers)
      .def("fill_bernoulli", fill_bernoulli)
      .def("fill_words", fill_words)
      .def("permutation", permutation);

  nb::class_<Sampler>(module, "Sampler")
      .def("__init__",
           [](Sampler* self, std::uint64_t seed, std::int64_t samples, std::int64_t batch_size,
              int leaves, bool shuffle, std::string_view purpose) {
             new (self) Sampler(seed, {samples, batch_size, leaves, shuffle, purpose});
           })
      .def("steps_per_epoch", &Sampler::steps_per_epoch)
      .def("epoch_of", &Sampler::epoch_of)
      .def("batch_size", &Sampler::batch_size)
      .def("samples", &Sampler::samples, WithoutGil())
      .def("sample_at", &Sampler::sample_at);
}

}  // namespace distinit::python
