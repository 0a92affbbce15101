// All that generated CUDA needs.
#pragma once

#include "ferrule/atomics.h"
#include "ferrule/faults.h"
#include "ferrule/hopper.h"
#include "ferrule/integer_vectors.h"
#include "ferrule/numbers.h"
#include "ferrule/utilities.h"
#include "ferrule/vector.h"
#include "ferrule/warp.h"
