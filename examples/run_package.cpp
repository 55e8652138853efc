// Runs a converted PyTorch model from its AOTInductor package, with no Python.
//
// usage: run_package MODEL.pt2 INPUTS.pt OUTPUTS.pt [REPEATS]
//
// Each .pt file is a tuple of tensors, as torch.save writes it and torch.load reads it. Nothing
// here names sievelet: linking sievelet::torch registers the operators that the package calls.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace {

using Tensors = std::vector<at::Tensor>;

Tensors read_tensors(const std::string& path, at::Device device) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " cannot be read");
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const auto tuple = torch::jit::pickle_load(bytes).toTuple();
  Tensors tensors;
  for (const c10::IValue& item : tuple->elements()) tensors.push_back(item.toTensor().to(device));
  return tensors;
}

void write_tensors(const std::string& path, const Tensors& tensors) {
  std::vector<c10::IValue> items;
  for (const at::Tensor& tensor : tensors) items.emplace_back(tensor.cpu());
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(items));
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), std::ssize(bytes)).flush();
  if (!file) throw std::runtime_error(path + " cannot be written");
}

/// By the host's clock. Copying a number to the host waits for the device.
double microseconds(torch::inductor::AOTIModelPackageLoader& model, const Tensors& inputs,
                    int repeats) {
  const auto start = std::chrono::steady_clock::now();
  Tensors outputs;
  for (int repeat = 0; repeat < repeats; ++repeat) outputs = model.run(inputs);
  (void)outputs.at(0).flatten().slice(0, 0, 1).cpu();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return time.count() / repeats;
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  if (arguments.size() != 3 && arguments.size() != 4) {
    std::cerr << "usage: run_package MODEL.pt2 INPUTS.pt OUTPUTS.pt [REPEATS]\n";
    return 2;
  }
  const c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(arguments[0]);
  const at::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));
  const Tensors inputs = read_tensors(arguments[1], device);
  write_tensors(arguments[2], model.run(inputs));
  if (arguments.size() == 4) {
    std::cout << microseconds(model, inputs, std::stoi(arguments[3])) << " microseconds a call\n";
  }
} catch (const std::exception& error) {
  std::cerr << "run_package: " << error.what() << '\n';
  return 1;
}
