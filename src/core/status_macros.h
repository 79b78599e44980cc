#pragma once

#include "sparsemla/status.h"

#define SPARSEMLA_TRY(expression)                                    \
  do {                                                               \
    if (::sparsemla::Status status_ = (expression); !status_.ok()) { \
      return status_;                                                \
    }                                                                \
  } while (false)
