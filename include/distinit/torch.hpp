#pragma once

// distinit for LibTorch 1.13 and later. Link `distinit::torch`.
//
//     const at::Device device = distinit::torch::init(dist);
//     distinit::torch::broadcast_parameters(dist, *model);
//     distinit::torch::GradientSum gradients(dist, *model, /*leaves=*/8);
//     for (int step = 0; step < steps; ++step) {
//       gradients.compute(step, [&](int leaf) { loss(step, leaf).backward(); });
//       optimizer.step();
//       distinit::torch::audit_module(audit, step, *model);
//     }

#include <distinit/distinit.hpp>
#include <distinit/torch/audit.hpp>
#include <distinit/torch/gradients.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/tensors.hpp>
