#pragma once

#include <string>
#include <vector>

namespace sparsemla::test {

// A large grid of cases of every operation, for each GPU that this build can use.
std::vector<std::string> sweep_cases();

}  // namespace sparsemla::test
