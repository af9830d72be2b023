#pragma once

/// Keeps a function out of libdistinit's exported symbols. Use it if the signature has a type of
/// another library, such as fmt, whose layout may differ between libdistinit and its users.
#define DISTINIT_HIDDEN [[gnu::visibility("hidden")]]
