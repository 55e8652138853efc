// The subcommands of `sievelet`. main.cpp turns flags into these structs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sievelet::cli {

struct NmsCommand {
  std::string device = "auto";
  std::string boxes;
  std::string scores;
  std::string classes;
  std::string output;
  double iou_threshold = 0.5;
  std::optional<double> score_threshold;
  std::optional<std::int64_t> top_k;
  std::optional<std::int64_t> max_out;
  std::optional<std::string> box_format;
  bool agnostic = false;

  void run() const;
};

struct SpmmCommand {
  std::string device = "auto";
  std::string matrix;
  std::string x;
  std::string output;
  int widen = 1;
  std::int64_t tokens = 256;
  std::string dtype = "auto";

  void run() const;
};

struct ExplainCommand {
  std::string device = "auto";
  std::string op;
  std::int64_t tokens = 0;
  std::int64_t features = 0;
  std::int64_t depth = 0;
  std::string dtype = "int8";
  double sparsity = 0;
  int vector = 32;
  std::optional<std::string> pattern;

  void run() const;
};

struct RunCommand {
  std::string device = "auto";
  std::string model;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool unfused = false;

  void run() const;
};

struct InspectCommand {
  std::string device = "auto";
  std::string file;

  void run() const;
};

/// What `prune` and `pack` have in common.
struct TensorFlags {
  std::string input;
  std::string output;
  std::vector<std::string> only;
  std::vector<std::string> skip;
  std::vector<std::string> transposed;
  std::string vector = "auto";
  std::optional<std::string> pattern;  ///< "2:4", if any
};

struct PruneCommand : TensorFlags {
  std::optional<double> sparsity;
  bool unaligned = false;

  void run() const;
};

struct PackCommand : TensorFlags {
  std::optional<std::string> dtype;

  void run() const;
};

struct BenchCommand {
  std::string device = "auto";
  bool json = false;

  void run() const;
};

}  // namespace sievelet::cli
