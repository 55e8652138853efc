#include "core/errors.hpp"
#include "device/facts.hpp"
#include "plan/backend.hpp"

namespace sievelet {

std::string describe(Device device) {
  const DeviceFacts& facts = facts_of(device);
  if (!device.is_cuda()) return cpu::describe();
  return join(facts.name, ", compute capability ", facts.capability / 10, ".",
              facts.capability % 10, ", ", facts.sms, " SMs, ",
              facts.architecture == Architecture::sm90 ? "sm90" : "sm80", " kernels");
}

}  // namespace sievelet
