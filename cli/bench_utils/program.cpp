#include "bench_utils/program.hpp"

#include <iostream>

#include "core/errors.hpp"

namespace sievelet::bench_utils {

Device choose_device(const std::string& name) {
  if (name != "auto") return device_named(name);
  const std::vector<Device> usable = devices();
  return usable[usable.size() > 1 ? 1 : 0];
}

int exit_status_of(const char* program, const std::function<int()>& run) {
  try {
    const int status = run();
    if (!std::cout.flush()) fail("the output could not be written");
    return status;
  } catch (const std::bad_alloc&) {
    std::cerr << program << ": there is not enough memory\n";
  } catch (const std::exception& error) {
    std::cerr << program << ": " << error.what() << '\n';
  }
  return 1;
}

}  // namespace sievelet::bench_utils
