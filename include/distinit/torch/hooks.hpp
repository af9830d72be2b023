#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

// Not part of the public API.

namespace distinit::torch::detail {

/// While it lives, calls a function whenever autograd has added to a parameter's gradient.
class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, std::function<void()> callback)
      : accumulator_(::torch::autograd::impl::grad_accumulator(parameter)),
        key_(accumulator_->add_post_hook(std::make_unique<Hook>(std::move(callback)))) {}
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook() { accumulator_->del_post_hook(key_); }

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

  /// The parameter holds it only weakly. Its type differs between LibTorch's versions.
  decltype(::torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator_;
  std::uintptr_t key_;
};

}  // namespace distinit::torch::detail
