#include "operators.hpp"

#include <map>

namespace sievelet::libtorch {
namespace {

/// Filled while the library loads, and only read after that.
auto& direct_kernels() {
  static std::map<std::string, void (*)(DirectArguments&), std::less<>> kernels;
  return kernels;
}

std::string text_from(StringHandle handle) {
  size_t length = 0;
  const char* letters = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &letters));
  std::string text(letters, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

}  // namespace

void DirectArguments::give(const Tensor& result) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_assign_tensors(result.get(), next(tensors)));
}

void DirectArguments::give(const Tensors& results) {
  for (const Tensor& result : results) give(result);
}

template <>
std::string Arguments::unboxed(StableIValue value) {
  return text_from(unboxed<StringHandle>(value));
}

template <>
std::optional<std::string> Arguments::unboxed(StableIValue value) {
  const auto handle = unboxed<std::optional<StringHandle>>(value);
  return handle ? std::optional(text_from(*handle)) : std::nullopt;
}

template <>
std::vector<std::string> Arguments::unboxed(StableIValue value) {
  std::vector<std::string> texts;
  for (StringHandle handle : unboxed<std::vector<StringHandle>>(value)) {
    texts.push_back(text_from(handle));
  }
  return texts;
}

std::string coded_signature(std::string signature) {
  using Change = std::pair<std::string_view, std::string_view>;
  for (const auto& [plain, coded] :
       {Change("ScalarType", "int"), Change("Tensor?[] ", "Tensor?[]? "),
        Change("int[] ", "int[]? "), Change("=[]", "=None")}) {
    for (size_t at = signature.find(plain); at != std::string::npos; at = signature.find(plain)) {
      signature.replace(at, plain.size(), coded);
    }
  }
  return signature;
}

void define_direct(const std::string& name, void (*kernel)(DirectArguments&)) {
  direct_kernels().emplace(name, kernel);
}

/// What a package's code calls where a program has linked this library. It throws.
extern "C" [[gnu::visibility("default")]] void sievelet_torch_call(
    const char* name, const double* numbers, size_t number_count, const char* const* texts,
    size_t text_count, const AtenTensorHandle* tensors, size_t tensor_count) {
  const auto kernel = direct_kernels().find(std::string_view(name));
  if (kernel == direct_kernels().end()) {
    fail("there is no operator ", name, "; expected a package made by this release");
  }
  DirectArguments arguments{{numbers, number_count}, {texts, text_count}, {tensors, tensor_count}};
  kernel->second(arguments);
}

}  // namespace sievelet::libtorch
