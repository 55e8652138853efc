#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sievelet/operand.hpp"

namespace sievelet {

/// `gelu` is the form with erf, and `gelu_tanh` is its tanh approximation.
enum class Activation : std::uint8_t { relu, silu, sigmoid, tanh, gelu, gelu_tanh };

/// The elementwise work after a product and its bias: an immutable chain, computed in float32.
/// Operands broadcast against the result and are read when the chain runs.
class Epilogue {
 public:
  static constexpr int max_steps = 12;

  /// `Side::left` computes `operand - value` in place of `value - operand`.
  enum class Side : std::uint8_t { right, left };

  /// Like every step, this returns a longer chain and leaves this one as it is.
  [[nodiscard]] Epilogue add(const Operand& operand) const;
  [[nodiscard]] Epilogue sub(const Operand& operand, Side side = Side::right) const;
  [[nodiscard]] Epilogue mul(const Operand& operand) const;
  [[nodiscard]] Epilogue div(const Operand& operand, Side side = Side::right) const;
  [[nodiscard]] Epilogue minimum(const Operand& operand) const;
  [[nodiscard]] Epilogue maximum(const Operand& operand) const;

  [[nodiscard]] Epilogue activate(Activation activation) const;
  [[nodiscard]] Epilogue relu() const { return activate(Activation::relu); }
  [[nodiscard]] Epilogue silu() const { return activate(Activation::silu); }
  [[nodiscard]] Epilogue sigmoid() const { return activate(Activation::sigmoid); }
  [[nodiscard]] Epilogue tanh() const { return activate(Activation::tanh); }
  [[nodiscard]] Epilogue gelu() const { return activate(Activation::gelu); }
  [[nodiscard]] Epilogue leaky_relu(float negative_slope = 0.01F) const;
  [[nodiscard]] Epilogue clamp(float min = -std::numeric_limits<float>::infinity(),
                               float max = std::numeric_limits<float>::infinity()) const;

  /// Multiplies by `activation(gate's product + bias)`. The first step for a weight that was
  /// packed with a gate, and for no other.
  [[nodiscard]] Epilogue gate(Activation activation = Activation::silu,
                              const std::optional<View>& bias = std::nullopt) const;

  /// As the last step, this gives int8 or uint8 values. Elsewhere it quantizes and dequantizes.
  [[nodiscard]] Epilogue quantize(const Parameter& scale, const Parameter& zero_point = 0,
                                  DType dtype = DType::int8) const;

  /// Not part of the public interface: how the library reads the chain.
  struct Step {
    enum class Kind : std::uint8_t {
      add,
      sub,
      mul,
      div,
      minimum,
      maximum,
      activate,
      leaky_relu,
      clamp,
      gate,
      quantize,
      lookup,  ///< `table[clamp(round(value) - low, 0, 255)]`
    };
    Kind kind = Kind::add;
    Operand operand = {};
    Side side = Side::right;
    Activation activation = Activation::relu;
    DType dtype = DType::int8;
    float low = 0;
    float high = 0;
    const float* table = nullptr;  ///< on the device
  };
  [[nodiscard]] std::span<const Step> steps() const { return steps_; }
  [[nodiscard]] std::span<Step> steps() { return steps_; }
  [[nodiscard]] Epilogue then(const Step& step) const;
  /// Why `step` cannot join the chain of a result with `rank` axes; nothing if it can, whatever the
  /// extents and strides turn out to be. Of each array only the type and the rank are read.
  [[nodiscard]] std::optional<std::string> refusal(const Step& step, int rank) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace sievelet
