// MXNet's dialect: whole rows in, whole rows out.
#include "core/views.hpp"
#include "ops/nms_call.hpp"

namespace sievelet {
namespace {

void check_columns(const BoxNmsOptions& options, int64_t width) {
  const int start = options.coord_start;
  if (start < 0 || start + int64_t{4} > width) {
    fail("coord_start is ", start, "; expected 4 columns from it within rows of ", width);
  }
  const auto check = [&](const char* name, int column) {
    if (column < 0 || column >= width || (column >= start && column - start < 4)) {
      fail(name, " is ", column, "; expected a column from 0 to ", width - 1,
           " outside the coordinates, which start at ", start);
    }
  };
  check("score_index", options.score_index);
  if (options.id_index >= 0) check("id_index", options.id_index);
  if (options.id_index == options.score_index) {
    fail("id_index and score_index are both ", options.id_index, "; expected different columns");
  }
  if (options.in_format == BoxFormat::xywh || options.out_format == BoxFormat::xywh) {
    fail("in_format or out_format is xywh; expected corner (xyxy) or center (cxcywh)");
  }
}

}  // namespace

NmsCall NmsCall::for_box_nms(const View& data, const BoxNmsOptions& options) {
  if (data.shape.rank() < 2 || data.shape[-1] > max_extent) {
    fail("data has shape ", data.shape, "; expected [..., n, k]");
  }
  const int64_t count = data.shape[-2];
  const int64_t width = data.shape[-1];
  check_array("data", data, real_types, data.device);
  check_columns(options, width);
  NmsCall call(leading(data.shape, -2), count, 1, data.device);
  NmsJob& job = call.job_;
  const View corners = data.slice(-1, options.coord_start, options.coord_start + 4);
  call.bind(NmsJob::boxes, with_new_axis(corners, corners.shape.rank() - 1), {count, 1, 4});
  call.bind(NmsJob::records, data, {count, width});
  job.dialect = Dialect::mxnet;
  job.record_width = static_cast<int32_t>(width);
  job.coordinate_start = options.coord_start;
  call.limit(count);
  if (options.topk == 0) {  // MXNet returns its input: with no scores, each row is kept in turn
    call.set_thresholds(infinity, std::nullopt, std::nullopt);
    return call;
  }
  call.bind(NmsJob::scores, data.select(-1, options.score_index), {count});
  if (options.id_index >= 0) {
    call.bind(NmsJob::classes, data.select(-1, options.id_index), {count});
    job.by_class = !options.force_suppress;
    job.has_background = true;
    job.background = options.background_id;
  }
  job.box_format = options.in_format;
  job.out_format = options.out_format;
  call.set_thresholds(options.overlap_thresh, options.valid_thresh,
                      options.topk < 0 ? std::nullopt : std::optional(options.topk));
  return call;
}

void box_nms(const Context& context, const View& data, const View& out,
             const BoxNmsOptions& options, const std::optional<View>& sources) {
  NmsCall call = NmsCall::for_box_nms(data, options);
  const int64_t count = data.shape[-2];
  call.write_to(NmsJob::out_records, "out", out, data.dtype, {count, data.shape[-1]});
  check_apart("data", data, out, false);
  if (sources) call.write_to(NmsJob::out_indices, "sources", *sources, DType::int64, {count});
  call.run(context);
}

}  // namespace sievelet
