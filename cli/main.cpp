#include <CLI/CLI.hpp>
#include <iostream>

#include "bench_utils/program.hpp"
#include "commands.hpp"
#include "device/gpu.hpp"

namespace sievelet::cli {
namespace {

void print_info() {
  std::cout << "sievelet " << version() << '\n';
  const std::vector<Device> usable = devices();
  for (const Device device : usable) std::cout << device << ": " << describe(device) << '\n';
  if (usable.size() > 1) return;
  std::cout << "cuda: none; "
            << (gpu::all().empty() ? gpu::absence() : "compute capability 8.0 is the least")
            << '\n';
}

template <class Command>
CLI::App* add_command(CLI::App& app, const char* name, const char* summary, Command& command) {
  CLI::App* added = app.add_subcommand(name, summary);
  added->add_option("--device", command.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  return added->callback([&command] { command.run(); });
}

void add_nms(CLI::App& app, NmsCommand& nms) {
  CLI::App* flags = add_command(app, "nms", "Print the indices of the boxes that NMS keeps", nms);
  flags
      ->add_option("boxes", nms.boxes,
                   ".npy or .csv rows of 4 coordinates, a score and a class; or COCO results .json")
      ->required();
  flags->add_option("scores", nms.scores, ".npy, if the boxes' file has none");
  flags->add_option("--classes", nms.classes, ".npy; only boxes of one class suppress each other");
  flags->add_option("--iou,--iou-threshold", nms.iou_threshold)->capture_default_str();
  flags->add_option("--score-threshold", nms.score_threshold, "Only greater scores take part");
  flags->add_option("--top-k", nms.top_k, "Only the best so many take part");
  flags->add_option("--max-out", nms.max_out, "Keep at most so many of each image");
  flags
      ->add_option("--box-format", nms.box_format,
                   "By default the header's, xywh for COCO, or else xyxy")
      ->check(CLI::IsMember({"xyxy", "xywh", "cxcywh"}));
  flags->add_flag("--agnostic", nms.agnostic, "Ignore the classes");
  flags->add_option(
      "-o,--output", nms.output,
      "Write .npy, .json or text in place of printing; from COCO, .json gets the kept results");
}

void add_spmm(CLI::App& app, SpmmCommand& spmm) {
  CLI::App* flags =
      add_command(app, "spmm", "Multiply a sparse matrix by a dense one, and time it", spmm);
  flags->add_option("matrix", spmm.matrix, ".smtx, .mtx or .npy, [N, K]")->required();
  flags->add_option("x", spmm.x, ".npy, [K, T]; by default random");
  flags->add_option("--vector", spmm.widen, "Repeat each entry down so many rows")
      ->capture_default_str();
  flags->add_option("--tokens", spmm.tokens, "T, for a random x")
      ->capture_default_str()
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 30));
  flags->add_option("--dtype", spmm.dtype, "By default float16 for an x of that type, else float32")
      ->check(CLI::IsMember({"auto", "float16", "float32"}));
  flags->add_option("-o,--output", spmm.output, "Write the product as .npy");
}

CLI::Option* add_pattern(CLI::App& flags, std::optional<std::string>& pattern) {
  return flags.add_option("--pattern", pattern, "Two of every four entries, in place of strips")
      ->check(CLI::IsMember({"2:4"}))
      ->excludes("--vector");
}

void add_explain(CLI::App& app, ExplainCommand& explain) {
  CLI::App* flags =
      add_command(app, "explain", "Say which kernel a product would take, and why", explain);
  const CLI::Range extent(std::int64_t{0}, std::int64_t{1} << 30);
  flags->add_option("op", explain.op)->required()->check(CLI::IsMember({"linear", "spmm"}));
  flags->add_option("tokens", explain.tokens)->required()->check(extent);
  flags->add_option("features", explain.features, "N")->required()->check(extent);
  flags->add_option("depth", explain.depth, "K")->required()->check(extent);
  flags->add_option("--dtype", explain.dtype)
      ->capture_default_str()
      ->check(CLI::IsMember({"int8", "float16", "bfloat16", "float32"}));
  flags->add_option("--sparsity", explain.sparsity, "In the pruner's pattern")
      ->capture_default_str();
  flags->add_option("--vector", explain.vector)->capture_default_str();
  add_pattern(*flags, explain.pattern)->excludes("--sparsity");
}

void add_run(CLI::App& app, RunCommand& run) {
  CLI::App* flags =
      add_command(app, "run", "Run a saved graph, or multiply by a saved weight", run);
  flags->add_option("model", run.model, ".safetensors")->required();
  flags->add_option("inputs", run.inputs, ".npy, in the graph's order or as NAME=FILE");
  flags->add_option("-o,--output", run.outputs, "Write an output as .npy; repeat it likewise")
      ->allow_extra_args(false);
  flags->add_flag("--unfused", run.unfused, "Run every node alone, for comparison");
}

void add_inspect(CLI::App& app, InspectCommand& inspect) {
  add_command(app, "inspect", "Check a safetensors file, and list what it holds", inspect)
      ->add_option("file", inspect.file, ".safetensors")
      ->required();
}

/// `vectors` are the words that `--vector` takes beside the heights.
template <class Command>
CLI::App* add_tensor_command(CLI::App& app, const char* name, const char* summary, Command& command,
                             std::vector<std::string> vectors) {
  CLI::App* flags = app.add_subcommand(name, summary)->callback([&command] { command.run(); });
  flags->add_option("input", command.input, ".safetensors, .npy, or a folder of shards")
      ->required();
  flags->add_option("-o,--output", command.output, "May be the input")->required();
  const auto add_globs = [flags](const char* flag, auto& globs, const char* help) {
    flags->add_option(flag, globs, help)->type_name("GLOB")->allow_extra_args(false);
  };
  add_globs("--only", command.only, "Take these matrices; by default all but embeddings");
  add_globs("--skip", command.skip, "Leave these as they are");
  add_globs("--transposed", command.transposed, "These are stored as [K, N], as in GPT-2");
  for (int height = 1; height <= 128; height *= 2) vectors.push_back(std::to_string(height));
  flags->add_option("--vector", command.vector, "The height of a strip")
      ->capture_default_str()
      ->check(CLI::IsMember(vectors));
  add_pattern(*flags, command.pattern);
  return flags;
}

void add_prune(CLI::App& app, PruneCommand& prune) {
  CLI::App* flags = add_tensor_command(
      app, "prune", "Zero the smallest column vectors or entries of a file's matrices", prune,
      {"auto"});
  flags->add_option("--sparsity", prune.sparsity,
                    "The share to remove, from 0 to 1; 2:4 needs none");
  flags->add_flag("--unaligned", prune.unaligned, "Leave the columns free, which runs more slowly")
      ->excludes("--pattern");
}

void add_pack(CLI::App& app, PackCommand& pack) {
  add_tensor_command(app, "pack", "Turn a file's matrices into weights that load can read", pack,
                     {"auto", "dense"})
      ->add_option("--dtype", pack.dtype, "By default each keeps its own; int8 quantizes each row")
      ->check(CLI::IsMember({"int8", "float16", "bfloat16", "float32"}));
}

int run(int count, char** arguments) {
  CLI::App app("Fused int8 layers, column-vector-sparse layers and non-maximum suppression",
               "sievelet");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(0, 1);
  app.add_subcommand("info", "Print the version, the devices and their kernels")
      ->callback(print_info);
  NmsCommand nms;
  SpmmCommand spmm;
  ExplainCommand explain;
  RunCommand run;
  InspectCommand inspect;
  PruneCommand prune;
  PackCommand pack;
  BenchCommand bench;
  add_nms(app, nms);
  add_spmm(app, spmm);
  add_explain(app, explain);
  add_run(app, run);
  add_inspect(app, inspect);
  add_prune(app, prune);
  add_pack(app, pack);
  add_command(app, "bench", "Time the three operators on this machine", bench)
      ->add_flag("--json", bench.json, "Print JSON in place of a table");
  CLI11_PARSE(app, count, arguments);
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return 1;
}

}  // namespace
}  // namespace sievelet::cli

int main(int count, char** arguments) {
  return sievelet::bench_utils::exit_status_of(
      "sievelet", [&] { return sievelet::cli::run(count, arguments); });
}
