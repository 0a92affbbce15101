// PTX instructions, emulated on the CPU.
#pragma once

#include "ferrule/ptx_bits.h"
#include "ferrule/ptx_floats.h"
#include "ferrule/ptx_matrices.h"
#include "ferrule/ptx_memory.h"
