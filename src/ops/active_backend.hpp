#pragma once

#include <optional>

#include "device/gpu.hpp"
#include "plan/backend.hpp"

namespace sievelet {

/// A context's back end, with its device current for as long as this lives.
class ActiveBackend {
 public:
  explicit ActiveBackend(const Context& context)
      : backend_(facts_of(context.device).architecture == Architecture::cpu ? cpu::backend()
                                                                            : cuda::backend()) {
    if (context.device.is_cuda()) scope_.emplace(context.device);
  }

  const Backend* operator->() const { return &backend_; }

 private:
  const Backend& backend_;
  std::optional<gpu::Scope> scope_;
};

}  // namespace sievelet
