#pragma once

// Two settings of libstdc++ change the layout of std::string and std::vector. A function's symbol
// does not show them if the type is inside one of our structs, or is a return value. These ABI tags
// add the settings to such symbols. A program and a library that differ in them then fail to link,
// and the missing symbol's name says why.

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
