// The subcommands of `sievelet`. main.cpp turns flags into these structs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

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

  void run() const;
};

struct BenchCommand {
  std::string device = "auto";
  bool json = false;

  void run() const;
};

}  // namespace sievelet::cli
