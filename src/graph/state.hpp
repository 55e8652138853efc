// What lies behind a `Graph`. Files and the bindings build one through this.
#pragma once

#include <array>
#include <list>
#include <mutex>

#include "graph/runner.hpp"

namespace sievelet {

class Graph::State {
 public:
  explicit State(Device device) : definition_(device) {}

  /// As `Definition`'s, until the graph is finished.
  graph::ValueId add(graph::Node node);
  int add_weight(const Weight& weight);
  void set_label(graph::ValueId value, const std::string& label);
  void finish(const std::vector<graph::Output>& outputs);

  [[nodiscard]] bool is_finished() const { return !output_ports_.empty(); }
  [[nodiscard]] const graph::Definition& definition() const { return definition_; }
  /// What `finish` was given.
  [[nodiscard]] const std::vector<graph::Output>& declared_outputs() const { return declared_; }
  [[nodiscard]] std::span<const Port> input_ports() const { return input_ports_; }
  [[nodiscard]] std::span<const Port> output_ports() const { return output_ports_; }
  [[nodiscard]] const graph::Schedule& schedule(bool fuse) const;

  /// A runner for one call, which then goes back to the graph for the next.
  class Lease {
   public:
    Lease(State& state, bool fuse);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    graph::Runner* operator->() { return &runner_.front(); }

   private:
    State& state_;
    bool fuse_;
    std::list<graph::Runner> runner_;
  };

 private:
  void check_open() const;

  graph::Definition definition_;
  std::vector<graph::Output> declared_;
  std::vector<graph::Output> outputs_;  ///< with the added counts
  std::vector<Port> input_ports_;
  std::vector<Port> output_ports_;
  std::array<graph::Schedule, 2> schedules_;  ///< unfused, then fused

  std::mutex mutex_;
  std::array<std::list<graph::Runner>, 2> idle_;
};

/// Refuses a workspace with fewer bytes than `Runner::prepare` asked for.
void check_workspace(std::span<std::byte> workspace, size_t needed);

}  // namespace sievelet
