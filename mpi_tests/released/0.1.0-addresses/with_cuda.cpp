// Takes the addresses of the CUDA functions of distinit 0.1.0. It is compiled and linked, not run.

#include <distinit/cuda.hpp>

#include "is.hpp"

using distinit::Context;
namespace cuda = distinit::cuda;

static_assert(is<int (*)(const Context&, int)>(&cuda::device));
static_assert(is<void (*)(const Context&, int)>(&cuda::bind_thread));
static_assert(is<cuda::Communicator (*)(const Context&)>(&cuda::world_communicator));
static_assert(is<cuda::Communicator (*)(const Context&)>(&cuda::host_communicator));

template <class T>
using Sum = void (*)(const Context&, std::span<T>, cudaStream_t, distinit::Label);

Sum<float> of_floats = &cuda::allreduce_sum;
Sum<double> of_doubles = &cuda::allreduce_sum;
Sum<distinit::Float16> of_halves = &cuda::allreduce_sum;
Sum<distinit::BFloat16> of_bfloats = &cuda::allreduce_sum;

int main() {}
