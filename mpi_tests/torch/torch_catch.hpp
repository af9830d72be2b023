#pragma once

// Include this after LibTorch's headers: their logging has macros of Catch2's names.

#undef CHECK
#undef CHECK_FALSE
#undef INFO

#include "support/catch.hpp"
