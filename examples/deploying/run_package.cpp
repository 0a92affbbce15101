// Runs an AOTInductor package that has plugins, with no Python.
//
//     run_package ./libplugins.so model.pt2 cpu 1 -2 3
//
// The numbers are the model's one input, a float32 vector. It prints the first output.
#include <ATen/ops/tensor.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>

int main(int count, char** arguments) try {
  if (count < 5) throw std::runtime_error("usage: run_package LIBRARY PACKAGE DEVICE NUMBER...");

  // Loading the library registers its operators. This call says whether all went well.
  void* plugins = dlopen(arguments[1], RTLD_NOW);
  auto check = plugins ? (const char* (*)())dlsym(plugins, "ferrule_torch_register") : nullptr;
  if (const char* problem = check ? check() : dlerror()) throw std::runtime_error(problem);

  // Outside inference mode, so that plugins prepare the package's weights only once.
  torch::inductor::AOTIModelPackageLoader model(arguments[2]);

  std::vector<float> numbers;
  for (int index = 4; index < count; ++index) numbers.push_back(std::stof(arguments[index]));
  const at::Tensor input = at::tensor(numbers).to(at::Device(arguments[3]));
  const at::Tensor output = model.run({input})[0].to(at::kCPU, at::kFloat).contiguous();
  for (int64_t index = 0; index < output.numel(); ++index)
    std::printf("%g\n", output.const_data_ptr<float>()[index]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
