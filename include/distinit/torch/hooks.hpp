#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

// Not part of the public API.

namespace distinit::torch::detail {

/// Calls a function whenever autograd has added to a parameter's gradient, until it is destroyed.
/// This lets the sum start while the backward pass is still running.
class AccumulateGradHook {
 public:
  AccumulateGradHook(const at::Tensor& parameter, std::function<void()> callback)
      : accumulator_(::torch::autograd::impl::grad_accumulator(parameter)),
        key_(accumulator_->add_post_hook(std::make_unique<Hook>(std::move(callback)))) {}
  AccumulateGradHook(const AccumulateGradHook&) = delete;
  AccumulateGradHook& operator=(const AccumulateGradHook&) = delete;
  ~AccumulateGradHook() { accumulator_->del_post_hook(key_); }

 private:
  using Tensors = ::torch::autograd::variable_list;

  struct Hook final : ::torch::autograd::FunctionPostHook {
    explicit Hook(std::function<void()> function) : callback(std::move(function)) {}

    Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
      callback();
      return outputs;
    }

    std::function<void()> callback;
  };

  /// The parameter's AccumulateGrad node, which the parameter holds only weakly. The pointer's type
  /// differs between LibTorch's versions.
  decltype(::torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator_;
  std::uintptr_t key_;
};

}  // namespace distinit::torch::detail
