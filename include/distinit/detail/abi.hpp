#pragma once

// Two settings of libstdc++ change the layout of its types, but not the symbols of functions that
// take them inside our structs or return them. These tags do, so that a program and a library that
// differ fail to link, and the linker's message says why.

#include <version>

#if defined(_GLIBCXX_USE_CXX11_ABI) && !_GLIBCXX_USE_CXX11_ABI
#define DISTINIT_STRING_ABI [[gnu::abi_tag("needs_distinit_built_with_GLIBCXX_USE_CXX11_ABI_0")]]
#else
#define DISTINIT_STRING_ABI
#endif

#ifdef _GLIBCXX_DEBUG
#define DISTINIT_VECTOR_ABI [[gnu::abi_tag("needs_distinit_built_with_GLIBCXX_DEBUG")]]
#else
#define DISTINIT_VECTOR_ABI
#endif
