#pragma once

#include <functional>
#include <vector>

#include "sievelet/sievelet.hpp"

namespace sievelet::bench_utils {

/// How many copies of inputs of this size outgrow the device's cache, within reason.
int sets_for(Device device, std::size_t bytes);

std::vector<Array> copies(const View& array, Device device, int count);

/// Copies of a weight, in buffers of their own.
struct WeightCopies {
  WeightCopies(const Weight& weight, int count);

  std::vector<Array> buffers;
  std::vector<Weight> weights;
};

/// How long the host takes over one call, in µs.
double host_us(const std::function<void()>& call);

double median(std::vector<double> values);

/// The median time of `call`, in µs, as it goes through its sets of inputs. On a GPU that is in
/// replays of a CUDA graph.
double time_us(Device device, std::size_t workspace_bytes, int sets,
               const std::function<void(const Context&, int set)>& call);

}  // namespace sievelet::bench_utils
