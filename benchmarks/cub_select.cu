// CUB's ordered selection of the indices of non-zero floats, as a peer for NonZero.
#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_select.cuh>

struct IsSet {
  const float* values;
  __device__ bool operator()(int index) const { return values[index] != 0; }
};

extern "C" int select_nonzero(const float* values, int* indices, int* count, void* scratch,
                              cudaStream_t stream, size_t scratch_bytes, int size) {
  return cub::DeviceSelect::If(scratch, scratch_bytes, thrust::counting_iterator<int>(0), indices,
                               count, size, IsSet{values}, stream);
}
