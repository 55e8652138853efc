#include "core/errors.hpp"
#include "device/gpu.hpp"
#include "device/partition.hpp"

namespace sievelet {

const DeviceFacts& facts_of(Device device) {
  static const DeviceFacts host{.name = "CPU"};
  if (!device.is_cuda()) return host;
  const auto& gpus = gpu::all();
  if (gpus.empty()) fail("device is ", device, ", but ", gpu::absence());
  if (device.index < 0 || device.index >= std::ssize(gpus)) {
    fail("device is ", device, "; expected cuda:0 to cuda:", gpus.size() - 1);
  }
  const DeviceFacts& facts = gpus[device.index];
  if (facts.architecture == Architecture::cpu) {
    fail("device is ", device, " (", facts.name, "); expected compute capability 8.0 or later");
  }
  return facts;
}

const DeviceFacts& facts_of(Device device, PlannedStream stream) {
  const DeviceFacts& whole = facts_of(device);
  return device.is_cuda() && stream ? gpu::facts_on(device, *stream) : whole;
}

std::vector<Device> devices() {
  std::vector<Device> usable = {Device::cpu()};
  for (int index = 0; index < std::ssize(gpu::all()); ++index) {
    if (gpu::all()[index].architecture != Architecture::cpu) usable.push_back(Device::cuda(index));
  }
  return usable;
}

void synchronize(const Context& context) {
  if (context.device.is_cuda()) gpu::synchronize(context);
}

}  // namespace sievelet
