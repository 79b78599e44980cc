// Operand lists for wgmma, whose accumulators must be spelled out one register at a time.
#pragma once

#define SPARSEMLA_SUMS_8(s, i)                                                                          \
  "+f"(s[i]), "+f"(s[(i) + 1]), "+f"(s[(i) + 2]), "+f"(s[(i) + 3]), "+f"(s[(i) + 4]), "+f"(s[(i) + 5]), \
      "+f"(s[(i) + 6]), "+f"(s[(i) + 7])
#define SPARSEMLA_SUMS_16(s, i) SPARSEMLA_SUMS_8(s, i), SPARSEMLA_SUMS_8(s, (i) + 8)
#define SPARSEMLA_SUMS_32(s, i) SPARSEMLA_SUMS_16(s, i), SPARSEMLA_SUMS_16(s, (i) + 16)
#define SPARSEMLA_SUMS_64(s, i) SPARSEMLA_SUMS_32(s, i), SPARSEMLA_SUMS_32(s, (i) + 32)
#define SPARSEMLA_SUMS_128(s, i) SPARSEMLA_SUMS_64(s, i), SPARSEMLA_SUMS_64(s, (i) + 64)

#define SPARSEMLA_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SPARSEMLA_FIRST_16 SPARSEMLA_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SPARSEMLA_FIRST_32 \
  SPARSEMLA_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPARSEMLA_FIRST_64                                                           \
  SPARSEMLA_FIRST_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPARSEMLA_FIRST_128                                                                      \
  SPARSEMLA_FIRST_64                                                                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
