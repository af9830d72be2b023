#pragma once

// Everything but <distinit/torch.hpp> and <distinit/cuda.hpp>, which need those libraries.

#include <distinit/audit.hpp>
#include <distinit/collectives.hpp>
#include <distinit/context.hpp>
#include <distinit/dtype.hpp>
#include <distinit/error.hpp>
#include <distinit/fingerprint.hpp>
#include <distinit/group.hpp>
#include <distinit/log.hpp>
#include <distinit/options.hpp>
#include <distinit/point_to_point.hpp>
#include <distinit/random.hpp>
#include <distinit/sampler.hpp>
#include <distinit/sharded_sum.hpp>
#include <distinit/sum.hpp>
#include <distinit/tensor_view.hpp>
#include <distinit/work.hpp>
