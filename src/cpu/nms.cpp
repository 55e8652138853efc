// NMS on the CPU: sharing out the images, and the steps for each.
#include "plan/nms.hpp"
#include "cpu/kernels.hpp"
#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"

namespace sievelet::cpu {
namespace {

void suppress_image(const NmsJob& job, int32_t index, const CpuNmsScratch& layout,
                    std::byte* scratch, int threads) {
  int64_t starts[NmsJob::field_count];
  for (int name = 0; name < NmsJob::field_count; ++name) {
    starts[name] = NmsImage::start_of(job, name, index);
  }
  const NmsTask task{job, starts, layout, scratch, threads};
  const std::span<Key> keys = collect_keys(task);
  const int32_t kept = job.soft ? suppress_softly(task, keys) : suppress_greedily(task, keys);
  const NmsImage image = task.image();
  for (int32_t slot = kept; slot < job.max_out; ++slot) image.write_padding(slot);
  image.write_count(kept);
}

}  // namespace

void suppress(const Context&, const NmsJob& job, const NmsPlan& plan, std::byte* scratch) {
  const CpuNmsScratch layout(CpuNmsSize::of(job));
  const int threads = threads_for(30.0 * job.images * job.box_count * job.class_count);
  // Where images are too few for the threads, these share one image's boxes and classes instead.
  const bool shares_images = job.images == 1 || (layout.buckets > 1 && 2 * job.images <= threads);
  const auto run_team = [&](int64_t team) {
    for (int64_t index = team; index < job.images; index += plan.teams) {
      check_interruption();
      suppress_image(job, static_cast<int32_t>(index), layout, scratch + team * plan.team_bytes,
                     shares_images ? threads : 1);
    }
  };
  parallel_for(plan.teams, shares_images ? 1 : threads, run_team, Tasks::lengthy);
}

}  // namespace sievelet::cpu
