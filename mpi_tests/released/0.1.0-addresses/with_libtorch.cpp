// Takes the addresses of the LibTorch functions of distinit 0.1.0. It is only compiled.

#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>

#include <distinit/torch.hpp>

#include "is.hpp"

namespace ours = distinit::torch;
using distinit::Audit;
using distinit::Context;
using ours::GradientSum;
using ours::NamedTensors;
using std::int64_t;
using Module = torch::nn::Module;
using Backward = void (&)(int);

static_assert(is<at::Device (*)(const Context&)>(&ours::init));
static_assert(is<at::Device (*)(const Context&)>(&ours::device));
static_assert(is<void (*)(const Context&, int64_t, int)>(&ours::seed_leaf));
static_assert(is<void (*)(const Context&, const NamedTensors&, int)>(&ours::broadcast));
static_assert(
    is<void (*)(const Context&, const Module&, int)>(&ours::broadcast_parameters<Module>));
static_assert(is<distinit::Fingerprint (*)(const NamedTensors&)>(&ours::fingerprint));
static_assert(
    is<void (*)(Audit&, int64_t, std::string_view, const NamedTensors&)>(&ours::audit_replicated));
static_assert(is<void (*)(Audit&, int64_t, const Module&)>(&ours::audit_module<Module>));
static_assert(
    is<void (*)(Audit&, int64_t, std::string_view, int, const at::Tensor&)>(&ours::audit_leaf));
static_assert(is<void (GradientSum::*)(int64_t, Backward)>(&GradientSum::compute<Backward>));
