"""The `mma.sync` kernel, for GPUs from Ampere on."""
