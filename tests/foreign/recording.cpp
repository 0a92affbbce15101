// Added to fake_driver.cpp: what Triton's own launcher needs, and tensor maps that can be compared.
extern "C" {

int cuModuleLoadData(void** module, void* image) { return *module = image, 0; }
int cuModuleGetFunction(void** function, void* module) { return *function = module, 0; }
int cuFuncGetAttribute(int* value, int which) { return *value = which ? 0 : 1024, 0; }
int cuPointerGetAttribute(void** found, int, void* address) { return *found = address, 0; }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* data, const int64_t* extents,
                           const int64_t* strides, const unsigned* box, const unsigned* steps,
                           int interleave, int swizzle, int promotion, int fill) {
  struct {
    void* data;
    int options[6];
    int axes[5][4];
  } asked{data, {type, int(rank), interleave, swizzle, promotion, fill}};
  for (unsigned axis = 0; axis < rank; ++axis) {
    const int numbers[] = {int(extents[axis]), axis ? int(strides[axis - 1]) : 0, int(box[axis]),
                           int(steps[axis])};
    memcpy(asked.axes[axis], numbers, sizeof numbers);
  }
  memset(map, 0, 128);
  memcpy(map, &asked, sizeof asked);
  return 0;
}
}
