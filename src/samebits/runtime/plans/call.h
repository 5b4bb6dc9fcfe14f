// Splits a call into its kind, which a plan is made for, and its variables, which a plan computes with.
#pragma once

#include <ATen/Context.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/function.h>

#include <mutex>

#include "plan.h"

namespace samebits {

// Held to find a kind or add a plan, and never while one runs. A fork waits for it.
static std::mutex lock;

inline bool in_dual_level() {
  const std::lock_guard held(lock);  // so that no child inherits PyTorch's own mutex locked
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

// Any other key, as a tracer, a subclass or a negated tensor adds, has work to do that a plan would skip.
inline bool is_plain(c10::DispatchKeySet keys) {
  using K = c10::DispatchKey;
  static const uint64_t plain = c10::DispatchKeySet({
      K::CPU, K::CUDA, K::SparseCPU, K::SparseCsrCPU, K::AutogradCPU, K::AutogradOther, K::ADInplaceOrView,
      K::BackendSelect, K::AutocastCPU, K::AutocastCUDA}).raw_repr();
  return !(keys.raw_repr() & ~plain);
}

struct Call {
  Words kind;
  Registers variables;
  Words starts;  // each argument's first variable
  Tensors tensors;

  // All that a planned function may read besides its arguments. tests/runtime/plans holds them to it.
  static int64_t switches() {
    const auto& context = at::globalContext();
    const bool in_engine = torch::autograd::get_current_graph_task_id() != -1;
    const auto node = in_engine ? torch::autograd::get_current_node() : nullptr;
    const bool in_python_backward = node && std::strstr(typeid(*node).name(), "PyNode");
    int64_t flags = 0;
    for (bool flag : {
             context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
             context.userEnabledCuDNNSDP(), context.userEnabledMemEfficientSDP(), context.userEnabledFlashSDP(),
             context.userEnabledMathSDP(), c10::GradMode::is_enabled(),
             c10::AutogradState::get_tls_state().get_fw_grad_mode(), in_dual_level(), in_engine, in_python_backward})
      flags = 2 * flags + flag;
    for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV})
      flags = 8 * flags + static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, op));
    return flags;
  }

  void add_thread_keys(c10::DispatchKeySet keys) {
    const auto local = c10::impl::tls_local_dispatch_key_set();
    for (auto each : {keys, local.included_, local.excluded_}) kind.push_back(each.raw_repr());
  }

  // False for an argument that no plan can take. `sized` says that its integers are sizes.
  bool add(const c10::IValue& value, bool sized) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isNone()) return note('n', 0);
    if (value.isBool()) return note('b', value.toBool());
    if (value.isDouble()) return note('f', std::bit_cast<int64_t>(value.toDouble()));
    if (value.isInt()) {
      if (sized) variables.push_back(value.toInt());
      return note('i', sized ? 0 : value.toInt());
    }
    if (value.isDevice()) return note('d', std::hash<c10::Device>()(value.toDevice()));
    if (value.isString()) {
      const auto& text = value.toStringRef();
      kind.append(text.begin(), text.end());
      return note('s', text.size());
    }
    if (!value.isList()) return false;
    note('l', value.toListRef().size());
    for (const auto& item : value.toListRef())
      if (!add(item, sized)) return false;
    return true;
  }

 private:
  bool note(char type, int64_t value) {
    kind.append({type, value});
    return true;
  }

  bool add(const at::Tensor& tensor) {
    if (!tensor.defined()) return note('n', 0);
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (!is_plain(tensor.key_set()) || (impl->autograd_meta() && tensor._fw_grad(0).defined())) return false;
    const auto dtype = static_cast<int64_t>(tensor.scalar_type());
    if (impl->is_wrapped_number()) {
      // Python sees a number.
      int64_t bits[2] = {};
      std::memcpy(bits, tensor.const_data_ptr(), tensor.element_size());
      return note('w', dtype) && note('w', bits[0]) && note('w', bits[1]);
    }
    const auto layout = tensor.layout();
    const int64_t form = (tensor.dim() * 16 + static_cast<int64_t>(layout)) * 2 + tensor.requires_grad();
    note('t', (form * 256 + dtype) * 256 + tensor.get_device() + 1);
    variables.append(tensor.sizes().begin(), tensor.sizes().end());
    if (layout == c10::kStrided) {
      if (!impl->has_storage() || (tensor.numel() && !impl->storage_initialized())) return false;
      variables.append(tensor.strides().begin(), tensor.strides().end());
      variables.push_back(reinterpret_cast<int64_t>(tensor.const_data_ptr()));
      variables.push_back(reinterpret_cast<int64_t>(tensor.storage().unsafeGetStorageImpl()));
      tensors.push_back(tensor);
      return true;
    }
    if (layout == c10::kSparse) {
      const auto* coo = static_cast<const at::SparseTensorImpl*>(impl);
      return note('c', coo->coalesced()) && add(coo->indices()) && add(coo->values());
    }
    const auto* compressed = static_cast<const at::SparseCsrTensorImpl*>(impl);
    return add(compressed->compressed_indices()) && add(compressed->plain_indices()) && add(compressed->values());
  }
};

}  // namespace samebits
