// The whole public interface.
#pragma once

#include "sievelet/array.hpp"
#include "sievelet/conv.hpp"
#include "sievelet/detect.hpp"
#include "sievelet/error.hpp"
#include "sievelet/graph.hpp"
#include "sievelet/linear.hpp"
#include "sievelet/nms.hpp"
#include "sievelet/prune.hpp"
#include "sievelet/quantize.hpp"
#include "sievelet/roi_align.hpp"
#include "sievelet/store.hpp"
