#include <distinit/context.hpp>

int main() { distinit::dist_init({.seed = 1}); }
