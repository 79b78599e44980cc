// The whole C++ API. Each operation takes a struct of arguments, outputs included, and an Execution.
// Those that need scratch memory have a workspace_size overload, which looks at shapes alone.
#pragma once

#include "sparsemla/attention.h"
#include "sparsemla/batch.h"
#include "sparsemla/cache.h"
#include "sparsemla/copy_entries.h"
#include "sparsemla/execution.h"
#include "sparsemla/indexer.h"
#include "sparsemla/masks.h"
#include "sparsemla/norm_rope.h"
#include "sparsemla/pools.h"
#include "sparsemla/sample.h"
#include "sparsemla/status.h"
#include "sparsemla/tensor.h"
#include "sparsemla/top_k.h"
#include "sparsemla/validate.h"
#include "sparsemla/verify.h"
#include "sparsemla/version.h"
