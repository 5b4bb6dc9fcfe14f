// A plan: arithmetic on a call's sizes, with guards, and then the allocations and launches that serve the call.
// recording.py writes the words that this reads.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided_ops.h>

#include <atomic>
#include <bit>
#include <cstring>

namespace samebits {

using Words = c10::SmallVector<int64_t, 96>;
using Registers = c10::SmallVector<int64_t, 1024>;
using Tensors = c10::SmallVector<at::Tensor, 16>;

enum Operation : int64_t { CONSTANT, GUARD, ADD, SUB, MUL, DIV, MOD, AND, OR, XOR, LEFT, RIGHT, BITS, LESS, EQUAL };
enum Step : int64_t { ALLOCATE, FREE, ON_GPU, ON_CPU, CALL, RETURN, PASS_ON, PYTHON };
enum Value : int64_t { NONE, TENSOR, VIEW, INTEGER, FLOAT, BOOL, INTEGERS };

// NVIDIA's driver and PyTorch's stream, by address, so that building needs no CUDA toolkit.
struct Driver {
  int (*launch)(int64_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  int (*context)(int64_t*);
  int (*stream)(int32_t, void**);
  int (*encode)(
      void*, int, unsigned, int64_t, const int64_t*, const int64_t*, const int*, const int*, int, int, int, int);
};
inline Driver driver;

// As `TensorMap` and `_encode` in driver.py.
struct TensorMap {
  int64_t at, kind, swizzle, element_size, rows, columns;
  struct alignas(128) Encoded { uint64_t words[16]; };

  int encode(Encoded& out, const Words& values, int64_t faulty_below) const {
    const int64_t sizes[] = {values[at + 2], values[at + 1]}, line = values[at + 3] * element_size;
    const int box[] = {static_cast<int>(columns), static_cast<int>(rows)}, ones[] = {1, 1};
    const int status = driver.encode(&out, kind, 2, values[at], sizes, &line, box, ones, 0, swizzle, 2, 0);
    if ((sizes[1] - 1) * line + sizes[0] * element_size <= faulty_below) out.words[1] &= ~(uint64_t{1} << 21);
    return status;
  }
};
constexpr int64_t MOST_MAPS = 8;

struct Instruction {
  int64_t operation, a, b;
  bool operator==(const Instruction& other) const {
    return operation == other.operation && a == other.a && b == other.b;
  }
};

struct Plan {
  int64_t counter, context;
  c10::Device device{c10::kCPU};
  std::vector<Instruction> code;
  std::vector<int64_t> steps;
  std::vector<c10::OperatorHandle> ops;
  // Where instruction i fails, others[i] is tried next. It skips the instructions that both begin with.
  std::vector<std::atomic<Plan*>> others;
  size_t shared = 0;

  Plan(const int64_t* words, size_t count, const char* names) : others(words[4]) {
    counter = words[0], context = words[1];
    device = c10::Device(words[2] ? c10::kCUDA : c10::kCPU, static_cast<c10::DeviceIndex>(words[3]));
    const int64_t* at = words + 5;
    for (int64_t i = 0; i < words[4]; i++, at += 3) code.push_back({at[0], at[1], at[2]});
    steps.assign(at, words + count);
    // Each op's name and overload, up to an empty name.
    while (*names) {
      const char* overload = names + std::strlen(names) + 1;
      ops.push_back(c10::Dispatcher::singleton().findSchemaOrThrow(names, overload));
      names = overload + std::strlen(overload) + 1;
    }
  }

  // The first instruction that fails, or their number. As in Python, division rounds down and nothing wraps around.
  size_t evaluate(Registers& registers, size_t variables) const {
    registers.resize_for_overwrite(variables + code.size());
    int64_t* r = registers.data();
    for (size_t i = shared; i < code.size(); i++) {
      const auto [operation, a, b] = code[i];
      int64_t& out = r[variables + i];
      switch (operation) {
        case CONSTANT: out = a; break;
        case GUARD: if (r[a] != b) return i; break;
        case ADD: if (__builtin_add_overflow(r[a], r[b], &out)) return i; break;
        case SUB: if (__builtin_sub_overflow(r[a], r[b], &out)) return i; break;
        case MUL: if (__builtin_mul_overflow(r[a], r[b], &out)) return i; break;
        case DIV:
        case MOD: {
          if (r[b] == 0 || r[a] == INT64_MIN) return i;
          const int64_t rest = r[a] % r[b], down = rest != 0 && (rest < 0) != (r[b] < 0);
          out = operation == DIV ? r[a] / r[b] - down : rest + down * r[b];
          break;
        }
        case AND: out = r[a] & r[b]; break;
        case OR: out = r[a] | r[b]; break;
        case XOR: out = r[a] ^ r[b]; break;
        case LEFT: if (r[b] < 0 || r[b] > 62 || __builtin_mul_overflow(r[a], int64_t{1} << r[b], &out)) return i; break;
        case RIGHT: if (r[b] < 0) return i; out = r[a] >> std::min<int64_t>(r[b], 63); break;
        case BITS: out = r[a] ? 64 - __builtin_clzll(r[a] < 0 ? -static_cast<uint64_t>(r[a]) : r[a]) : 0; break;
        case LESS: out = r[a] < r[b]; break;
        case EQUAL: out = r[a] == r[b]; break;
      }
    }
    return code.size();
  }
};

// Takes the steps of a plan whose guards hold. `tensors` starts as the call's, and grows with each allocation.
class Run {
 public:
  Run(const Plan& plan, const Registers& registers, Tensors& tensors)
      : plan(plan), r(registers.data()), tensors(tensors), at(plan.steps.data()) {}

  void serve(torch::jit::Stack& stack, size_t arguments) {
    for (;;) switch (*at++) {
        case ALLOCATE: allocate(); break;
        case FREE: tensors[*at++].reset(); break;
        case ON_GPU: on_gpu(); break;
        case ON_CPU: on_cpu(); break;
        case CALL: {
          const auto& op = plan.ops[*at++];
          torch::jit::Stack given;
          push(given);
          op.callBoxed(given);
          break;
        }
        default: torch::jit::drop(stack, arguments); return push(stack);
      }
  }

 private:
  const Plan& plan;
  const int64_t* r;
  Tensors& tensors;
  const int64_t* at;

  Words integers() {
    Words found;
    for (int64_t left = *at++; left; left--) found.push_back(r[*at++]);
    return found;
  }

  void allocate() {
    const auto dtype = static_cast<c10::ScalarType>(*at++);
    const Words sizes = integers(), strides = integers();
    tensors.push_back(at::_ops::empty_strided::call(
        c10::fromIntArrayRefSlow(sizes), c10::fromIntArrayRefSlow(strides), dtype, c10::kStrided, plan.device, {}));
  }

  // A kernel's addresses, each a tensor and an offset in bytes, and then its sizes.
  Words arguments() {
    Words found;
    for (int64_t left = *at++; left; left--, at += 2)
      found.push_back((at[0] < 0 ? 0 : reinterpret_cast<int64_t>(tensors[at[0]].data_ptr())) + r[at[1]]);
    return found;
  }

  void on_gpu() {
    const int64_t function = at[0], threads = at[1], shared = at[2], faulty_below = at[3], mapped = at[4];
    TORCH_CHECK(mapped <= MOST_MAPS, "samebits cannot launch a kernel with ", mapped, " tensor maps");
    const auto* maps = reinterpret_cast<const TensorMap*>(at + 5);
    at = reinterpret_cast<const int64_t*>(maps + mapped);
    const int64_t programs = r[*at++];
    Words values = arguments();
    values.append(2, 0);  // Triton's pointers to scratch memory
    c10::SmallVector<void*, 96> places;
    for (int64_t& value : values) places.push_back(&value);
    TORCH_CHECK(0 <= programs && programs <= INT32_MAX, "samebits cannot launch ", programs, " programs at once");
    void* stream = nullptr;
    int status = driver.stream(plan.device.index(), &stream);
    TensorMap::Encoded encoded[MOST_MAPS];
    for (int64_t i = 0; i < mapped && programs && !status; i++) {
      status = maps[i].encode(encoded[i], values, faulty_below);
      places[maps[i].at] = &encoded[i];
    }
    if (programs && !status)
      status = driver.launch(function, programs, 1, 1, threads, 1, 1, shared, stream, places.data(), nullptr);
    TORCH_CHECK(!status, "CUDA error ", status, " while samebits was launching a kernel");
  }

  void on_cpu() {
    const auto function = reinterpret_cast<void (*)(int64_t, int64_t, const int64_t*)>(at[0]);
    const int64_t programs = r[at[1]];
    at += 2;
    const Words values = arguments();
    if (programs) function(programs, at::get_num_threads(), values.data());
  }

  at::Tensor view() {
    const at::Tensor& base = tensors[at[0]];
    const auto dtype = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(at[1]));
    const int64_t bytes = base.storage_offset() * base.element_size() + r[at[2]];
    at += 3;
    const Words sizes = integers(), strides = integers();
    auto made = c10::make_intrusive<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), dtype);
    made->set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides), bytes / dtype.itemsize());
    return at::Tensor(std::move(made));
  }

  void push(torch::jit::Stack& stack) {
    for (int64_t left = *at++; left; left--) switch (*at++) {
        case NONE: stack.emplace_back(); break;
        case TENSOR: *at < 0 ? stack.emplace_back(at::Tensor()) : stack.emplace_back(tensors[*at]), at++; break;
        case VIEW: stack.emplace_back(view()); break;
        case INTEGER: stack.emplace_back(r[*at++]); break;
        case FLOAT: stack.emplace_back(std::bit_cast<double>(*at++)); break;
        case BOOL: stack.emplace_back(*at++ != 0); break;
        case INTEGERS: stack.emplace_back(c10::IntArrayRef(integers())); break;
      }
  }
};

}  // namespace samebits
