// PTX instructions, emulated on the CPU.
#pragma once

#include "ferrule/ptx_barriers.h"
#include "ferrule/ptx_bits.h"
#include "ferrule/ptx_bulk_copies.h"
#include "ferrule/ptx_floats.h"
#include "ferrule/ptx_matrices.h"
#include "ferrule/ptx_memory.h"
#include "ferrule/ptx_warpgroups.h"
