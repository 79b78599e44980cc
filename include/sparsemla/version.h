// The version of these headers. The build and the Python package read theirs from here.
#pragma once

#define SPARSEMLA_VERSION_MAJOR 0
#define SPARSEMLA_VERSION_MINOR 1
#define SPARSEMLA_VERSION_PATCH 0

// One number that grows with each release: 1.2.3 is 10203.
#define SPARSEMLA_VERSION (SPARSEMLA_VERSION_MAJOR * 10000 + SPARSEMLA_VERSION_MINOR * 100 + SPARSEMLA_VERSION_PATCH)
