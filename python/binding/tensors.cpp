#include "tensors.hpp"

#include <fmt/ranges.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <span>

#include "fail.hpp"

namespace moe4::binding {
namespace {

/// DLPack's table of C functions, which spares a Python call for each tensor. Torch has it from
/// 2.10 on.
const DLPackExchangeAPI* exchange_api(nb::handle type) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (!PyCapsule_CheckExact(capsule.ptr())) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(nb::borrow<nb::capsule>(capsule).data());
  const bool usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

struct Request {
  const char* name;
  Shape shape = Shape::matrix;
  std::optional<DLDataTypeCode> narrow_type;
};

DType dtype_of(const Request& request, DLDataType type) {
  const auto is = [&](DLDataTypeCode code, int bits) {
    return type.code == code && type.bits * type.lanes == bits;
  };
  if (is(kDLBfloat, 16)) return DType::bf16;
  if (is(kDLFloat, 16)) return DType::f16;
  if (is(kDLFloat, 32)) return DType::f32;
  if (is(kDLFloat, 64)) return DType::f64;
  if (is(kDLInt, 32)) return DType::i32;
  if (is(kDLInt, 64)) return DType::i64;
  if (is(kDLUInt, 8)) return DType::u8;
  if (request.narrow_type && (is(*request.narrow_type, 8) || is(kDLInt, 8))) return DType::u8;
  const char* family = type.code == kDLInt              ? "int"
                       : type.code == kDLUInt           ? "uint"
                       : type.code == kDLBool           ? "bool"
                       : type.code == kDLComplex        ? "complex"
                       : type.code == kDLFloat8_e4m3fn  ? "E4M3 float"
                       : type.code == kDLFloat8_e8m0fnu ? "E8M0 float"
                                                        : "float";
  fail(ErrorKind::invalid_argument, "{} is {}{}, which it cannot be", request.name, family,
       type.bits);
}

Device device_of(const Request& request, DLDevice device) {
  if (device.device_type == kDLCUDA) return {DeviceKind::cuda, device.device_id};
  require(device.device_type == kDLCPU || device.device_type == kDLCUDAHost,
          "{} is on DLPack device type {}, but must be on the CPU or on CUDA", request.name,
          static_cast<int>(device.device_type));
  return {};
}

Matrix to_matrix(const Request& request, const DLTensor& tensor) {
  const std::span<const int64_t> sizes(tensor.shape, tensor.ndim);
  const auto expect = [&](bool right, const char* need) {
    if (right) return;
    fail(ErrorKind::invalid_argument, "{} has shape [{}], but {}", request.name,
         fmt::join(sizes, ", "), need);
  };
  expect(request.shape != Shape::matrix || tensor.ndim >= 2, "needs at least 2 dimensions");
  expect(request.shape != Shape::row || tensor.ndim == 1, "must have 1 dimension");
  Matrix matrix{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                .dtype = dtype_of(request, tensor.dtype),
                .device = device_of(request, tensor.device),
                .rows = 1,
                .columns = 1};
  int leading = tensor.ndim;
  if (request.shape != Shape::column) {
    matrix.columns = sizes[--leading];
    matrix.column_stride = tensor.strides[leading];
    expect(matrix.present(), "cannot be empty");
  }
  matrix.row_stride = matrix.columns;
  bool even = true;
  while (leading-- > 0) {
    if (sizes[leading] == 1) continue;
    if (matrix.rows == 1) matrix.row_stride = tensor.strides[leading];
    even = even && tensor.strides[leading] == matrix.rows * matrix.row_stride;
    matrix.rows *= sizes[leading];
  }
  expect(even || matrix.rows == 0, "its rows are not evenly spaced: make it contiguous");
  return matrix;
}

template <class Array>
Matrix view(const Request& request, nb::handle object) {
  if (object.is_none()) return {};
  if (const DLPackExchangeAPI* api = exchange_api(object.type())) {
    DLTensor tensor;
    if (api->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
      const nb::python_error cause;
      const std::string text = nb::str(cause.value()).c_str();
      fail(ErrorKind::invalid_argument, "{} cannot be read: {}", request.name,
           text.substr(0, text.find('\n')));
    }
    return to_matrix(request, tensor);
  }
  Array array;
  if (!nb::try_cast(object, array, /*convert=*/false)) {
    fail(ErrorKind::invalid_argument,
         "{} is a {}, but must be a torch tensor or a {}NumPy array of a built-in type",
         request.name, nb::inst_name(object).c_str(), Array::ReadOnly ? "" : "writable ");
  }
  const nb::dlpack::dtype type = array.dtype();
  return to_matrix(request,
                   {.data = const_cast<void*>(static_cast<const void*>(array.data())),
                    .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                    .ndim = static_cast<int32_t>(array.ndim()),
                    .dtype = {type.code, type.bits, type.lanes},
                    .shape = const_cast<int64_t*>(array.shape_ptr()),
                    .strides = const_cast<int64_t*>(array.stride_ptr())});
}

using Readable = nb::ndarray<nb::ro>;

}  // namespace

Matrix input(const char* name, nb::handle tensor, Shape shape) {
  return view<Readable>({name, shape}, tensor);
}

Matrix output(const char* name, nb::handle tensor, Shape shape) {
  return view<nb::ndarray<>>({name, shape}, tensor);
}

Matrix codes_input(nb::handle tensor) {
  return view<Readable>({"codes", Shape::matrix, kDLFloat4_e2m1fn}, tensor);
}

Matrix scales_input(nb::handle tensor, Format format) {
  return view<Readable>(format == Format::mxfp4
                            ? Request{"an MXFP4 scale", Shape::matrix, kDLFloat8_e8m0fnu}
                            : Request{"an NVFP4 scale", Shape::matrix, kDLFloat8_e4m3fn},
                        tensor);
}

Framework::Framework(nb::handle tensor_type, nb::callable allocate, nb::callable stream)
    : exchange_(exchange_api(tensor_type)),
      allocate_(std::move(allocate)),
      stream_(std::move(stream)) {}

Memory Framework::allocate(size_t bytes, Device device) const {
  if (exchange_ != nullptr) {
    auto size = static_cast<int64_t>(bytes);
    DLTensor wanted{.device = {device.kind == DeviceKind::cuda ? kDLCUDA : kDLCPU, device.index},
                    .ndim = 1,
                    .dtype = {kDLUInt, 8, 1},
                    .shape = &size};
    DLManagedTensorVersioned* made = nullptr;
    const auto ignore = [](void* /*context*/, const char* /*kind*/, const char* /*message*/) {};
    if (exchange_->managed_tensor_allocator(&wanted, &made, nullptr, ignore) == 0) {
      return {static_cast<std::byte*>(made->dl_tensor.data) + made->dl_tensor.byte_offset,
              [made](std::byte* /*data*/) { made->deleter(made); }};
    }
  }
  // A failure above ends here too, so that the host sees its framework's own exception.
  nb::object tensor = allocate_(bytes);
  auto* data = static_cast<std::byte*>(output("memory", tensor, Shape::column).data);
  return {data, [owner = tensor.release()](std::byte* /*data*/) {
            const nb::gil_scoped_acquire gil;
            owner.dec_ref();
          }};
}

Stream Framework::stream() const {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Stream>(nb::cast<uintptr_t>(stream_()));
}

}  // namespace moe4::binding
