// CLASP's benchmark, flag for flag and line for line, on sievelet's kernels.
#include <CLI/CLI.hpp>
#include <iostream>

#include "bench_utils/arrays.hpp"
#include "bench_utils/cublas.hpp"
#include "bench_utils/inputs.hpp"
#include "bench_utils/program.hpp"
#include "bench_utils/timing.hpp"
#include "core/checks.hpp"

namespace sievelet::bench_utils {
namespace {

struct Flags {
  std::string sparsity_type = "cvs";
  std::string spmm;
  std::string gemm = "cuBlas";
  std::string precision = "half";
  std::string pattern;
  std::string device = "auto";
  int block_size = 8;
  int64_t m = 1024;
  int64_t k = 256;
  int64_t n = 256;
  double density = 0.2;
  unsigned seed = 1;
  bool check = false;
  bool random = false;
};

void declare(CLI::App& app, Flags& flags) {
  const auto one_of = [](std::vector<std::string> names) {
    return CLI::IsMember(std::move(names), CLI::ignore_case);
  };
  const CLI::Range extent(int64_t{1}, int64_t{1} << 24);
  app.option_defaults()->always_capture_default();
  app.add_option("--sparsity-type", flags.sparsity_type)->transform(one_of({"cvs", "csr", "2:4"}));
  app.add_option("--spmm", flags.spmm, "The name to print")
      ->transform(one_of({"CLASP", "sputnik"}));
  app.add_option("--gemm", flags.gemm)->transform(one_of({"cuBlas"}));
  app.add_option("--precision", flags.precision)->transform(one_of({"half", "single"}));
  app.add_option("--block-size", flags.block_size, "The height of a column vector");
  app.add_option("--m", flags.m, "Rows of the sparse matrix")->check(extent);
  app.add_option("--k", flags.k, "Its columns")->check(extent);
  app.add_option("--n", flags.n, "Columns of the dense matrix")->check(extent);
  app.add_option("--d", flags.density, "The share of columns that a strip keeps")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("pattern,--pattern", flags.pattern, "A .smtx file, in place of --m, --k and --d");
  app.add_option("--seed", flags.seed);
  app.add_option("--device", flags.device, "auto, cpu, cuda or cuda:N");
  app.add_flag("--check", flags.check, "Compare with float64, and fail if the result is wrong");
  app.add_flag("--random", flags.random, "Accepted; values are always random");
}

int run(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const bool csr = flags.sparsity_type == "csr";
  const bool two_four = flags.sparsity_type == "2:4";
  const int vector = csr || two_four ? 1 : flags.block_size;
  check_vector(vector);
  if (!(flags.density >= 0)) fail("--d is ", flags.density, "; expected 0 to 1");
  const DType dtype = flags.precision == "half" ? DType::float16 : DType::float32;
  Inputs inputs(flags.seed);
  const auto draw = [&] {
    return two_four ? inputs.two_four(flags.m, flags.k)
                    : inputs.pattern(flags.m, flags.k, vector, flags.density);
  };
  Matrix matrix = flags.pattern.empty() ? draw() : read_matrix(flags.pattern, vector);
  inputs.randomize(matrix);
  std::cerr << "benchmark_spmm: the kernels are sievelet's, on " << describe(device) << '\n';
  std::cout << matrix.rows << ' ' << matrix.columns << ' ' << flags.n << '\n';

  const Array x = inputs.array(dtype, {matrix.columns, flags.n});
  PackOptions options{.vector = two_four ? dense_vector : vector, .dtype = dtype, .device = device};
  if (two_four) options.pattern = Pattern::two_four;
  const Weight packed = pack(matrix, options);
  const int sets = sets_for(device, packed.buffer().size() + x.bytes().size());
  const WeightCopies w(packed, sets);
  const auto xs = copies(x, device, sets);
  const Array y(dtype, {matrix.rows, flags.n}, device);
  const double time =
      time_us(device, spmm_workspace(packed, xs[0]), sets,
              [&](const Context& context, int set) { spmm(context, w.weights[set], xs[set], y); });
  const bool as_sputnik = flags.spmm.empty() ? csr : flags.spmm == "sputnik";
  std::cout << (as_sputnik ? "Sputnik" : "CLASP") << " time: " << time / 1000 << '\n';

  const Array dense = converted(matrix.to_dense(), dtype, Device::cpu());
  if (const auto cublas = cublas_us(device, dense, x)) {
    std::cout << "cuBlas time: " << *cublas / 1000 << '\n';
  } else {
    std::cerr << "benchmark_spmm: cuBLAS is left out, since "
              << (device.is_cuda() ? "it is not installed\n" : "this runs on the CPU\n");
  }
  if (!flags.check) return 0;
  const bool right = is_product(dense, x, y);
  std::cout << "spmm_example test " << (right ? "PASSED\n" : "FAILED\n");
  return right ? 0 : 1;
}

}  // namespace
}  // namespace sievelet::bench_utils

int main(int count, char** arguments) {
  return sievelet::bench_utils::exit_status_of("benchmark_spmm", [&] {
    CLI::App app("Times a sparse product beside cuBLAS, as CLASP's benchmark does",
                 "benchmark_spmm");
    sievelet::bench_utils::Flags flags;
    declare(app, flags);
    CLI11_PARSE(app, count, arguments);
    return run(flags);
  });
}
