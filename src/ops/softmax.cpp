#include "ops/softmax.hpp"

#include "ops/active_backend.hpp"

namespace sievelet {
namespace {

Softmax::Rows rows_of(const View& view, int axis) {
  Softmax::Rows rows{.data = view.data, .stride = view.strides[axis]};
  const int rank = view.shape.rank();
  for (int other = 0; other < rank; ++other) {
    if (other != (axis + rank) % rank) rows.starts.append(view.shape[other], view.strides[other]);
  }
  return rows;
}

}  // namespace

void softmax(const Context& context, const View& x, int axis, const View& y) {
  if (x.shape.elements() == 0) return;
  const Softmax job{rows_of(x, axis), rows_of(y, axis), x.dtype, x.shape[axis]};
  ActiveBackend(context)->softmax(context, job);
}

}  // namespace sievelet
