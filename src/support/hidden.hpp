#pragma once

/// Keeps a function out of the library's exports. For those whose signatures have another library's
/// types, whose layout may differ between the library and its users.
#define DISTINIT_HIDDEN [[gnu::visibility("hidden")]]
