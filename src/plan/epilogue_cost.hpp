// What an epilogue adds to each result of a product, as `ProductSize` counts it.
#pragma once

#include "sievelet/epilogue.hpp"

namespace sievelet {

float epilogue_ops(const Epilogue& epilogue);

/// Takes a float result for 16 bits, since a call is planned before its result's type is known.
int result_bytes(const Epilogue& epilogue, const Shape& result);

}  // namespace sievelet
