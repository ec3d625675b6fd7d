#pragma once

#include <chrono>
#include <map>
#include <string>

#include "model/backend.h"

namespace llamacore {

// Seconds by operation. Matrix products go under the roles of their matrices.
using Profile = std::map<std::string, double>;

// Passes each operation on, and adds up the time that it takes.
class TimedOps final : public Ops {
 public:
  TimedOps(Ops& inner, Profile& profile) : inner_(inner), profile_(profile) {}

  void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) override {
    time("embedding", [&] { inner_.gather(out, table, rows); });
  }
  void keep_rows(Rows& rows, std::span<const int32_t> kept) override { inner_.keep_rows(rows, kept); }
  void norm(Rows out, const Norm& norm, Rows in) override {
    time("norm", [&] { inner_.norm(out, norm, in); });
  }
  void linear(std::initializer_list<Product> products, Rows in) override {
    std::string roles;
    for (const Product& product : products) roles += (roles.empty() ? "" : " + ") + product.linear.role;
    time(roles, [&] { inner_.linear(products, in); });
  }
  void glu(Rows out, const Linear& gate, const Linear& up, Rows in) override {
    time(gate.role + " + " + up.role, [&] { inner_.glu(out, gate, up, in); });
  }
  void store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) override {
    time("cache write", [&] { inner_.store(attention, slots, keys, values); });
  }
  void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) override {
    time("attention", [&] { inner_.attend(out, attention, slots, queries); });
  }

 private:
  template <class Work>
  void time(const std::string& name, const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    profile_[name] += elapsed.count();
  }

  Ops& inner_;
  Profile& profile_;
};

}  // namespace llamacore
