#pragma once

// libdistinit_portable replaces those functions of other libraries whose results depend on the CPU
// under any setting. With the option `portable`, calls to them are redirected here; see
// docs/same-bits.md. This macro exports such a replacement.

#define DISTINIT_REPLACEMENT extern "C" [[gnu::visibility("default")]]
