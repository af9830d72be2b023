#pragma once

// This library defines the functions of other libraries whose results depend on the CPU whatever
// their settings. With the option `portable`, calls to them come here. See docs/portable.md.

#define DISTINIT_REPLACEMENT extern "C" [[gnu::visibility("default")]]
