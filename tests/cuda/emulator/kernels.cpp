// Replaces torch's CUDA kernels with its CPU kernels, which work on the same memory in place.
// The rules of CUDA are kept: an operator refuses mixed devices, allocates its results from the caching
// allocator, draws from the GPU's generator, and synchronises where the real one must.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/library.h>

#include <map>
#include <set>

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = std::set<std::string>;

// These launch no kernel, so torch's own stay.
const Names KEPT = {
    "aten::empty",           "aten::empty_strided", "aten::resize_",       "aten::set_",
    "aten::as_strided",      "aten::view",          "aten::_reshape_alias", "aten::unfold",
    "aten::view_as_real",    "aten::view_as_complex", "aten::record_stream", "aten::is_set_to",
    "aten::is_pinned",       "aten::_pin_memory",   "aten::_local_scalar_dense",
    "aten::_fused_sdp_choice", "aten::_efficientzerotensor",
};
// These take their indices from either device.
const Names INDEXING = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"};
// These multiply 16-bit numbers and add them in fp32, as tensor cores do.
const Names PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};

// A CPU tensor on the memory of a CUDA tensor.
Tensor on_host(const Tensor& tensor) {
  auto options = tensor.options().device(at::kCPU);
  if (tensor.is_sparse())
    return at::_sparse_coo_tensor_unsafe(on_host(tensor._indices()), on_host(tensor._values()), tensor.sizes(),
                                         options, tensor.is_coalesced());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);  // an `out=` that the kernel will resize
  const auto& storage = tensor.storage();
  TORCH_CHECK(storage.nbytes(), "CUDA error: an illegal memory access was encountered (a freed storage)");
  int64_t elements = storage.nbytes() / tensor.element_size();
  return at::from_blob(storage.mutable_data(), {elements}, options)
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

Tensor on_device(const Tensor& tensor, c10::Device device) {
  auto options = tensor.options().device(device);
  if (tensor.is_sparse())
    return at::_sparse_coo_tensor_unsafe(on_device(tensor._indices(), device), on_device(tensor._values(), device),
                                         tensor.sizes(), options, tensor.is_coalesced());
  Tensor copy = at::empty_like(tensor, options);
  on_host(copy).copy_(tensor);
  return copy;
}

// `value` with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto changed = value.toList().copy();
  for (size_t i = 0; i < changed.size(); i++) changed.set(i, map_tensors(changed.get(i), change));
  return changed;
}

// Does nothing but tell torch.cuda.set_sync_debug_mode.
void synchronise() { c10::cuda::stream_synchronize(nullptr); }

// While this lives, the CPU's generator continues the sequence of a CUDA generator.
class BorrowedGenerator {
  static inline std::mutex in_use;
  std::lock_guard<std::mutex> guard{in_use};
  at::Generator cpu = at::globalContext().defaultGenerator(at::kCPU);
  Tensor state = cpu.get_state();

 public:
  explicit BorrowedGenerator(at::Generator cuda) {
    cpu.set_current_seed(cuda.current_seed() * 1'000'003 + cuda.get_offset());
    cuda.set_offset(cuda.get_offset() + 4);
  }
  ~BorrowedGenerator() { cpu.set_state(state); }
};

// Attention has other operators on the CPU. Theirs has no dropout, so that is left out.

Stack attention(const Stack& args, std::optional<Tensor> bias, const IValue& causal) {
  auto [output, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      args[0].toTensor().to(at::kFloat), args[1].toTensor().to(at::kFloat), args[2].toTensor().to(at::kFloat), 0,
      causal.toBool(), bias ? bias->to(at::kFloat) : bias, args.back().toOptional<double>());
  return {output.to(args[0].toTensor().scalar_type()), logsumexp};
}

Stack attention_backward(const Stack& args, std::optional<Tensor> bias, int output, const IValue& causal) {
  auto wide = [&](int i) { return args[i].toTensor().to(at::kFloat); };
  if (bias && !bias->defined()) bias.reset();
  auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      wide(0), wide(1), wide(2), wide(3), wide(output), wide(output + 1), 0, causal.toBool(),
      bias ? bias->to(at::kFloat) : bias, args.back().toOptional<double>());
  auto dtype = args[1].toTensor().scalar_type();
  return {query.to(dtype), key.to(dtype), value.to(dtype)};
}

Stack joined(Stack first, const Stack& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tensor unused() { return at::zeros({}, at::kLong); }

// From the arguments to the results. native_functions.yaml, in torch's source, has the order of both.
const std::map<std::string, std::function<Stack(const Stack&)>> ATTENTION = {
    {"aten::_scaled_dot_product_efficient_attention",
     [](auto& args) {
       return joined(attention(args, args[3].template toOptional<Tensor>(), args[6]), {unused(), unused()});
     }},
    {"aten::_scaled_dot_product_efficient_attention_backward",
     [](auto& args) {
       return joined(attention_backward(args, args[4].template toOptional<Tensor>(), 5, args[11]), {Tensor()});
     }},
    {"aten::_scaled_dot_product_flash_attention",
     [](auto& args) {
       int64_t queries = args[0].toTensor().size(2), keys = args[1].toTensor().size(2);
       return joined(attention(args, {}, args[4]), {Tensor(), Tensor(), queries, keys, unused(), unused(), unused()});
     }},
    {"aten::_scaled_dot_product_flash_attention_backward",
     [](auto& args) { return attention_backward(args, {}, 4, args[11]); }},
};

// Replaces the arguments, which are on the host, with the results.
void compute(const OperatorHandle& op, Stack& values) {
  const std::string& name = op.schema().name();
  if (auto found = ATTENTION.find(name); found != ATTENTION.end()) {
    values = found->second(values);
    return;
  }
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && values[2].toBool()) {  // half_to_float
    values[0] = values[0].toTensor().to(at::kFloat);
    values[2] = false;
  }
  std::optional<at::ScalarType> rounded_to;
  if (PRODUCTS.count(name) && op.schema().overload_name().empty() && values[0].toTensor().element_size() == 2) {
    rounded_to = values[0].toTensor().scalar_type();
    for (auto& value : values)
      value = map_tensors(value, [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.scalar_type() == rounded_to, "mat1 and mat2 must have the same dtype");
        return tensor.to(at::kFloat);
      });
  }
  if ((name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") &&
      values[3].toScalarType() != values[0].toTensor().scalar_type()) {  // after half_to_float
    rounded_to = values[3].toScalarType();
    values[3] = at::kFloat;
  }
  op.callBoxed(values);
  if (rounded_to) values[0] = values[0].toTensor().to(*rounded_to);
}

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::string& name = op.schema().name();
  Stack values = torch::jit::pop(*stack, op.schema().arguments().size());

  std::optional<c10::Device> device;
  std::optional<at::Generator> generator;
  std::map<c10::TensorImpl*, std::pair<Tensor, Tensor>> views;  // each host view, and its CUDA tensor
  bool has_mask = false, from_host = false;
  auto uses = [&](c10::Device other) {
    TORCH_CHECK(!device || device == other || name == "aten::copy_", "Expected all tensors to be on the same ",
                "device, but found at least two devices, ", *device, " and ", other, " (", name, ")");
    device = other;
  };
  for (auto& value : values) {
    if (value.isGenerator()) generator = std::exchange(value, {}).toGenerator();
    if (value.isDevice() && value.toDevice().is_cuda()) {
      auto asked = std::exchange(value, c10::Device(at::kCPU)).toDevice();
      uses(asked.has_index() ? asked : c10::Device(at::kCUDA, c10::cuda::current_device()));
    }
    bool indices = INDEXING.count(name) && value.isList();
    value = map_tensors(value, [&](const Tensor& tensor) {
      has_mask |= indices && tensor.scalar_type() == at::kBool;
      if (!tensor.is_cuda()) {  // a CPU scalar may go with any device
        from_host |= name == "aten::copy_" || (tensor.dim() && tensor.numel());
        if (tensor.dim() && tensor.numel() && !indices && name != "aten::copy_") uses(tensor.device());
        return tensor;
      }
      uses(tensor.device());
      Tensor view = on_host(tensor);
      views[view.unsafeGetTensorImpl()] = {view, tensor};
      return view;
    });
  }

  bool shape_depends_on_data = op.hasTag(at::Tag::dynamic_output_shape) || name == "aten::_coalesce";
  if (name == "aten::copy_" ? from_host && !values[2].toBool()
      : INDEXING.count(name) ? has_mask || from_host
                             : shape_depends_on_data || op.hasTag(at::Tag::data_dependent_output))
    synchronise();

  std::optional<BorrowedGenerator> borrowed;
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !ATTENTION.count(name))
    borrowed.emplace(generator.value_or(at::globalContext().defaultGenerator(*device)));
  Tensor destination = name == "aten::copy_" ? values[0].toTensor() : Tensor();
  compute(op, values);

  for (auto& [_, pair] : views) {
    auto& [view, tensor] = pair;
    if (view.sizes() != tensor.sizes()) on_host(tensor.resize_(view.sizes())).copy_(view);
  }
  for (auto& result : values)
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) {
      auto argument = views.find(tensor.unsafeGetTensorImpl());
      if (argument != views.end()) return argument->second.second;
      return tensor.is_same(destination) ? tensor : on_device(tensor, *device);  // a copy to the CPU stays there
    }));
}

// Adding a sparse tensor to a dense one, as SGD does, is the only other sparse kernel that the kit needs.
Tensor& add_sparse_(Tensor& self, const Tensor& other, const at::Scalar& alpha) {
  if (self.is_sparse()) return at::add_out(self, self, other, alpha);
  on_host(self).add_(on_host(other), alpha);
  return self;
}

struct Quiet : c10::WarningHandler {  // torch warns that kernels are being overridden
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void replace_cuda_kernels() {
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto replace = [&](const std::string& name, c10::DispatchKey key) {
    aten.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()));
  };
  for (auto& op : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(c10::DispatchKey::CUDA))
    if (op.name.starts_with("aten::") && !KEPT.count(op.name)) replace(toString(op), c10::DispatchKey::CUDA);
  replace("copy_", c10::DispatchKey::CUDA);
  replace("_coalesce", c10::DispatchKey::SparseCUDA);
  aten.impl("add_.Tensor", torch::dispatch(c10::DispatchKey::SparseCUDA, add_sparse_));
}
