// Stands at the dispatcher in front of an op's Python kernel, and serves each call that one of its plans covers.
// Any other call goes to Python, now and then with a request for a plan. launcher.py is the other side.

#include <pthread.h>

#include "call.h"

namespace samebits {

// Shared with Python.
struct Shared {
  int64_t level, other_settings, enabled;
  std::atomic<int64_t> served[4096];
};
static Shared shared;

struct Kind {
  std::atomic<Plan*> first{nullptr};
  std::atomic<int64_t> misses{0};
  std::vector<std::unique_ptr<Plan>> plans;
};

// What Python needs to make a plan, and where the plan goes.
struct Request {
  std::shared_ptr<Kind> kind;
  const Plan* failed;
  size_t at;
  int64_t level, switches;
  Words numbers;  // each argument's first variable, the number of variables, and their values
};
static thread_local Request* request;
// Python is watching a call, and must see the launches of the ops inside it too.
static thread_local bool watched;

struct Hash {
  size_t operator()(const Words& words) const {
    uint64_t hash = 0;
    for (int64_t word : words) hash = (hash ^ word) * 0x9E3779B97F4A7C15 + (hash >> 29);
    return hash;
  }
};

// An op's plans at one dispatch key. They outlast its fronts.
struct Table {
  std::unordered_map<Words, std::shared_ptr<Kind>, Hash> kinds;
  std::atomic<int64_t> calls{0}, requests{0};
  int64_t era = 0;

  std::shared_ptr<Kind> find(const Words& words) {
    const std::lock_guard held(lock);
    calls++;
    if (era != shared.other_settings) kinds.clear(), requests = 0, era = shared.other_settings;
    if (kinds.size() > 2048) kinds.clear();  // a number that changes with every call
    auto& kind = kinds[words];
    return kind ? kind : kind = std::make_shared<Kind>();
  }

  // A plan takes as long to make as twenty calls, so a kind must recur, and plans must be few beside the calls.
  bool may_request(Kind& kind) { return kind.misses++ && requests <= 256 + calls / 256 && ++requests; }
};

static bool holds_sizes(c10::TypePtr type) {
  while (type->containedTypes().size() == 1 || type->kind() == c10::TypeKind::OptionalType)
    type = type->containedTypes()[0];
  return type->kind() == c10::TypeKind::SymIntType;
}

class Front final : public c10::OperatorKernel {
 public:
  Front(const c10::OperatorHandle& op, c10::DispatchKey key, const c10::SafeKernelFunction& pytorchs, int64_t least,
        Table& table)
      : pytorchs(pytorchs), python(op.getComputedKernelForDispatchKey(key)), least(least), table(table) {
    for (const auto& argument : op.schema().arguments()) sized.push_back(holds_sizes(argument.real_type()));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (shared.level < least) return pytorchs.callBoxed(op, keys, stack);
    Call call;
    if (watched || !(shared.enabled && is_plain(keys) && describe(call, keys, *stack)))
      return in_python(op, keys, stack, nullptr);
    const std::shared_ptr<Kind> kind = table.find(call.kind);
    const size_t variables = call.variables.size();
    const Plan* failed = nullptr;
    size_t at = 0;
    for (const Plan* plan = kind->first; plan; failed = plan, plan = plan->others[at]) {
      if ((at = plan->evaluate(call.variables, variables)) < plan->code.size()) continue;
      if (plan->steps[0] == PYTHON || !in_context(*plan)) return in_python(op, keys, stack, nullptr);
      if (plan->steps[0] == PASS_ON) return pytorchs.callBoxed(op, keys, stack);
      Run(*plan, call.variables, call.tensors).serve(*stack, sized.size());
      shared.served[plan->counter]++;
      return;
    }
    if (!table.may_request(*kind)) return in_python(op, keys, stack, nullptr);
    Request wanted{kind, failed, at, call.kind[0], call.kind[1], call.starts};
    wanted.numbers.push_back(variables);
    wanted.numbers.append(call.variables.begin(), call.variables.begin() + variables);
    in_python(op, keys, stack, &wanted);
  }

 private:
  const c10::SafeKernelFunction pytorchs, python;
  const int64_t least;
  Table& table;
  std::vector<bool> sized;

  bool describe(Call& call, c10::DispatchKeySet keys, const torch::jit::Stack& stack) const {
    call.kind.append({shared.level, Call::switches(), shared.other_settings});
    call.add_thread_keys(keys);
    for (size_t i = 0; i < sized.size(); i++) {
      call.starts.push_back(call.variables.size());
      if (!call.add(stack[stack.size() - sized.size() + i], sized[i])) return false;
    }
    return true;
  }

  // A thread that has not called CUDA yet, or that has another GPU selected, is set right by Python's launch.
  static bool in_context(const Plan& plan) {
    int64_t current = 0;
    return !plan.context || (!driver.context(&current) && current == plan.context);
  }

  void in_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack, Request* wanted) {
    struct Withdraw {
      bool before = watched;
      ~Withdraw() { request = nullptr, watched = before; }
    } withdraw;
    request = wanted, watched |= wanted != nullptr;
    python.callBoxed(op, keys, stack);
  }
};

struct Silent final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace samebits

using namespace samebits;

extern "C" {

Shared* start() {
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  return &shared;
}

void use_driver(
    decltype(driver.launch) launch, decltype(driver.context) context, decltype(driver.stream) stream,
    decltype(driver.encode) encode) {
  driver = {launch, context, stream, encode};
}

int64_t take_count(int64_t counter) { return shared.served[counter].exchange(0); }

// What pybind11 asks for before it hands out the C++ object inside a Python one. Another ABI gets nothing.
const char* abi() {
#ifdef _LIBCPP_ABI_VERSION
  return "system_libcpp_abi" C10_STRINGIZE(_LIBCPP_ABI_VERSION);
#else
  return "system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_" C10_STRINGIZE(_GLIBCXX_USE_CXX11_ABI);
#endif
}
const void* kernel_type() { return &typeid(c10::SafeKernelFunction); }
const char* type_of_types() { return typeid(std::type_info).name(); }

const char* dtype_name(int64_t number) {
  static const auto known = static_cast<int64_t>(c10::ScalarType::Undefined);
  static std::string name;
  return number < known ? (name = c10::getDtypeNames(static_cast<c10::ScalarType>(number)).first).c_str() : nullptr;
}

Table* new_table() { return new Table; }

// Below the level `least`, every call goes straight to PyTorch's kernel.
void* attach(const char* name, const char* overload, const char* key, c10::SafeKernelFunction* pytorchs, int64_t least,
             Table* table) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name, overload);
  const auto place = c10::parseDispatchKey(key);
  // Never freed, since a thread may still be in it when it is detached.
  auto* front = new auto(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Front>(op, place, *pytorchs, least, *table)));
  Silent silent;
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  return new c10::RegistrationHandleRAII(dispatcher.registerImpl(
      op.operator_name(), place, c10::KernelFunction::makeFromBoxedKernel(*front), {}, nullptr, "samebits"));
}

void detach(c10::RegistrationHandleRAII* handle) { delete handle; }

// The request that came with this thread's call, if any. It lives until the call returns.
Request* take_request() { return std::exchange(request, nullptr); }

const int64_t* numbers_of(Request* wanted) { return wanted->numbers.data(); }

void add_plan(Request* wanted, const int64_t* words, int64_t count, const char* ops) {
  if (wanted->level != shared.level || wanted->switches != Call::switches()) return;  // changed by another thread
  auto plan = std::make_unique<Plan>(words, count, ops);
  const std::lock_guard held(lock);
  Kind& kind = *wanted->kind;
  auto& place = wanted->failed ? const_cast<Plan*>(wanted->failed)->others[wanted->at] : kind.first;
  if (place) return;  // another thread was quicker
  if (wanted->failed) {
    const auto &ours = plan->code, &theirs = wanted->failed->code;
    const auto parting = std::mismatch(theirs.begin(), theirs.begin() + wanted->at, ours.begin(), ours.end());
    plan->shared = parting.first - theirs.begin();
  }
  place = kind.plans.emplace_back(std::move(plan)).get();
}
}
