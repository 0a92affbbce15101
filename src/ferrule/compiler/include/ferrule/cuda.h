// All that generated CUDA needs.
#pragma once

#include "ferrule/atomics.h"
#include "ferrule/faults.h"
#include "ferrule/integer_vectors.h"
#include "ferrule/numbers.h"
#include "ferrule/utilities.h"
#include "ferrule/vector.h"
#include "ferrule/warp.h"

#if __CUDA_ARCH__ >= 900
#define FR_FROM_SM_90(text) asm volatile(text ::: "memory")
#else
#define FR_FROM_SM_90(text)
#endif
