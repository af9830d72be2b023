#include "reduce/kernels.hpp"

#include "support/cache_line.hpp"

namespace distinit::detail {
namespace {

template <class W, std::same_as<W>... Later>
DISTINIT_VECTOR_CLONES void add_each(W* sum, W* copy, std::size_t count, const W* first,
                                     const Later*... later) {
  if (copy == nullptr) {
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i) sum[i] = canonical(first[i] + (later[i] + ...));
  } else {
    DISTINIT_INDEPENDENT_ITERATIONS
    for (std::size_t i = 0; i < count; ++i)
      copy[i] = sum[i] = canonical(first[i] + (later[i] + ...));
  }
}

template <Summable T>
DISTINIT_VECTOR_CLONES void widen_each(const T* values, Wide<T>* wide, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) wide[i] = widened(values[i]);
}

template <Summable T>
DISTINIT_VECTOR_CLONES void narrow_each(const Wide<T>* wide, T* values, std::size_t count) {
  DISTINIT_INDEPENDENT_ITERATIONS
  for (std::size_t i = 0; i < count; ++i) values[i] = narrowed<T>(wide[i]);
}

template <class W>
void add_stretch(std::span<const std::byte* const> inputs, W* sum, W* copy, std::size_t first,
                 std::size_t last) {
  const auto input = [&](int index) { return reinterpret_cast<const W*>(inputs[index]) + first; };
  const auto chain_of = [&](auto... index) {
    add_each(sum + first, copy != nullptr ? copy + first : nullptr, last - first, input(index)...);
  };
  if (inputs.size() == 2) return chain_of(0, 1);
  if (inputs.size() == 3) return chain_of(0, 1, 2);
  if (inputs.size() == 4) return chain_of(0, 1, 2, 3);
  narrow_each<W>(input(0), sum + first, last - first);
  if (copy != nullptr) narrow_each<W>(sum + first, copy + first, last - first);
}

}  // namespace

template <class W>
void add_chain(std::span<const std::byte* const> inputs, std::byte* sum, std::size_t count,
               std::byte* copy) {
  auto* const values = reinterpret_cast<W*>(sum);
  const std::size_t head = values_before_line(values, count);
  add_stretch(inputs, values, reinterpret_cast<W*>(copy), 0, head);
  add_stretch(inputs, values, reinterpret_cast<W*>(copy), head, count);
}

template <Summable T>
void widen(const T* values, Wide<T>* wide, std::size_t count) {
  widen_each(values, wide, count);
}

template <Summable T>
void narrow(const Wide<T>* wide, T* values, std::size_t count) {
  narrow_each(wide, values, count);
}

template void add_chain<float>(std::span<const std::byte* const>, std::byte*, std::size_t,
                               std::byte*);
template void add_chain<double>(std::span<const std::byte* const>, std::byte*, std::size_t,
                                std::byte*);
template void widen(const float*, float*, std::size_t);
template void widen(const double*, double*, std::size_t);
template void widen(const Float16*, float*, std::size_t);
template void widen(const BFloat16*, float*, std::size_t);
template void narrow(const float*, float*, std::size_t);
template void narrow(const double*, double*, std::size_t);
template void narrow(const float*, Float16*, std::size_t);
template void narrow(const float*, BFloat16*, std::size_t);

}  // namespace distinit::detail
