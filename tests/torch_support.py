"""Shared by the tests of the PyTorch host."""

# These spare Inductor most of its start-up on the CPU.
QUICK_INDUCTOR = {
    "cpp.vec_isa_ok": False,
    "cpp_cache_precompile_headers": False,
    "force_disable_caches": True,
}
