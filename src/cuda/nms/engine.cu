// The whole of NMS or `detect` as one launch, whatever the number of boxes and images.
#include <cooperative_groups.h>

#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/nms/small_engine.hpp"
#include "cuda/nms/soft.cuh"
#include "cuda/nms/sort.cuh"
#include "cuda/nms/suppress.cuh"

namespace sievelet::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(nms_threads, 1)
    nms_kernel(const __grid_constant__ NmsJob job, const __grid_constant__ NmsPlan plan,
               std::byte* scratch) {
  __shared__ int64_t starts[NmsJob::field_count];
  __shared__ union {
    Selector::Shared select;
    SortShared sort;
    typename Suppressor<Real>::Shared suppress;
    SoftShared soft;
  } shared;

  wait_for_previous_kernel();
  Team team(plan, scratch);
  const NmsImage image(job, starts);
  for (int index = team.index; index < job.images; index += plan.teams) {
    const bool first = index == team.index;
    __syncthreads();
    if (threadIdx.x < NmsJob::field_count) {
      starts[threadIdx.x] = NmsImage::start_of(job, threadIdx.x, index);
    }
    for (int list = team.thread(); list < job.lists(); list += team.threads()) {
      team.counters()[Team::lists + list] = 0;
    }
    const bool is_sorted = sorts_from_scores(team, job);
    if (is_sorted) {
      __syncthreads();
      sort_from_scores(team, job, image, shared.sort);
    }
    if (first && team.size() > 1 && !plan.clustered) {
      // The workspace arrives dirty, the team's barrier included.
      if (team.thread() == 0) team.counters()[Team::arrivals] = 0;
      cooperative_groups::this_grid().sync();
    } else if (first && takes_all(job) && !is_sorted) {
      __syncthreads();
    } else {
      team.synchronize();
    }

    const KeyList list = is_sorted ? KeyList{team.array<Key>(plan.keys[0]), nullptr, job.box_count}
                                   : collect(team, job, image, shared.select);
    int kept = 0;
    if (!job.soft) {
      const Key* keys = is_sorted ? list.keys : sort(team, list, shared.sort);
      kept = Suppressor<Real>(team, job, image, shared.suppress).run(keys, list.count);
    } else if constexpr (!std::is_same_v<Real, Rotated>) {
      kept = suppress_softly<Real>(team, job, image, list, shared.soft);
    }
    for (int slot = kept + team.thread(); slot < job.max_out; slot += team.threads()) {
      image.write_padding(slot);
    }
  }
}

/// A block for each list.
__global__ void __launch_bounds__(256) selections_kernel(const Selections selections) {
  using Reduce = cub::BlockReduce<int64_t, 256>;
  __shared__ Reduce::TempStorage reduce;
  __shared__ int64_t before;
  const int list = blockIdx.x;
  wait_for_previous_kernel();
  int64_t sum = 0;
  for (int earlier = threadIdx.x; earlier < list; earlier += 256) sum += selections.counts[earlier];
  sum = Reduce(reduce).Sum(sum);
  if (threadIdx.x == 0) {
    before = sum;
    if (list == selections.lists - 1) *selections.total = sum + selections.counts[list];
    if (selections.lists == 0) *selections.total = 0;
  }
  __syncthreads();
  for (int slot = threadIdx.x; list < selections.lists && slot < selections.max_out; slot += 256) {
    selections.write(list, slot, before);
  }
}

}  // namespace

void suppress(const Context& context, const NmsJob& job, const NmsPlan& plan, std::byte* scratch) {
  if (plan.is_small) return suppress_in_cluster(context, job, plan);
  const Geometry geometry{.blocks = plan.teams * plan.team_size,
                          .threads = nms_threads,
                          .cluster = plan.clustered ? plan.team_size : 1,
                          .cooperative = !plan.clustered && plan.team_size > 1};
  if (job.is_rotated) return launch<nms_kernel<Rotated>>(context, geometry, job, plan, scratch);
  if (job.is_double()) return launch<nms_kernel<double>>(context, geometry, job, plan, scratch);
  launch<nms_kernel<float>>(context, geometry, job, plan, scratch);
}

void list_selections(const Context& context, const Selections& selections) {
  launch<selections_kernel>(context, {std::max(1, selections.lists), 256}, selections);
}

}  // namespace sievelet::cuda
