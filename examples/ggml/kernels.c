// A kernel library: ggml's tensor type, and four of ATen's ops as graphs of ggml's own.
#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <stdlib.h>
#include <string.h>

#include "gangway/kernel_abi.h"

#define TRY(expression)                \
  do {                                 \
    const gw_code code = (expression); \
    if (code != GW_OK) return code;    \
  } while (0)

typedef struct ggml_tensor tensor;
static const DLDataType kFloat32 = {kDLFloat, 32, 1};

// ---- The tensor type. ggml counts dimensions from the last, and strides in bytes. ----

static gw_code to_ggml(void* context, const DLTensor* dense, void** object, const char** why) {
  *why = dense->ndim > GGML_MAX_DIMS ? "ggml has four dimensions" : "out of memory";
  tensor* made = dense->ndim <= GGML_MAX_DIMS ? calloc(1, sizeof(tensor)) : NULL;
  if (made == NULL) return GW_INVALID_ARGUMENT;
  for (int i = 0, dim = dense->ndim - 1; i < GGML_MAX_DIMS; ++i, --dim) {
    made->ne[i] = dim >= 0 ? dense->shape[dim] : 1;
    const size_t compact = i == 0 ? sizeof(float) : made->nb[i - 1] * made->ne[i - 1];
    made->nb[i] = made->ne[i] > 1 ? dense->strides[dim] * sizeof(float) : compact;
  }
  made->type = GGML_TYPE_F32;
  made->data = dense->data;
  *object = made;
  return GW_OK;
}

static gw_code from_ggml(void* context, void* object, DLTensor* dense, const char** why) {
  const tensor* own = object;
  dense->data = own->data;
  for (int i = 0; i < dense->ndim && i < GGML_MAX_DIMS; ++i)
    dense->strides[dense->ndim - 1 - i] = (int64_t)(own->nb[i] / sizeof(float));
  return GW_OK;
}

static size_t buffers_of(void* object, gw_buffer buffers[GW_MAX_BUFFERS]) {
  buffers[0] = (gw_buffer){((tensor*)object)->data, ggml_nbytes(object)};
  return 1;
}

// ---- One call, as a graph ----

typedef struct {
  gw_kernel_call* call;
  struct ggml_context* ggml;
  struct ggml_cgraph* graph;
} job;

// Gives an argument as a ggml tensor over the caller's memory, and its shape.
static gw_code input(job* j, size_t index, tensor** x, DLTensor* seen) {
  gw_kernel_call* call = j->call;
  TRY(call->peek(call, &call->args[index], seen));
  if (memcmp(&seen->dtype, &kFloat32, sizeof(kFloat32)) != 0)
    return call->decline(call, "it takes only float32");
  if (seen->ndim > GGML_MAX_DIMS) return call->decline(call, "ggml has four dimensions");
  TRY(call->object(call, &call->args[index], "ggml", (void**)x));
  if (ggml_is_empty(*x)) return call->decline(call, "a tensor is empty");
  // ggml aborts on a view of a tensor whose elements overlap, as a broadcast's do.
  if (ggml_nbytes(*x) < ggml_nelements(*x) * sizeof(float)) *x = ggml_cont(j->ggml, *x);
  return GW_OK;
}

// Makes `node` the next result, and has ggml compute it in Gangway's memory.
static gw_code output(job* j, tensor* node, int32_t rank, const int64_t* shape) {
  DLTensor dense;
  TRY(j->call->add_output(j->call, kFloat32, rank, shape, &dense));
  node->data = dense.data;
  ggml_build_forward_expand(j->graph, node);
  return GW_OK;
}

static tensor* compact(job* j, tensor* x) {
  return ggml_is_contiguous(x) ? x : ggml_cont(j->ggml, x);
}

static float number(const gw_operand* value) {
  return (float)(value->kind == GW_OPERAND_FLOAT ? value->as.real : (double)value->as.integer);
}

// ggml aborts on shapes that do not fit. PyTorch has the message for them.
static gw_code misfit(job* j) { return j->call->decline(j->call, "its arguments do not fit"); }

// ---- The ops ----

// addmm(self, mat1, mat2, *, beta, alpha)
static gw_code addmm(job* j) {
  const gw_operand* args = j->call->args;
  tensor *bias, *a, *b;
  DLTensor seen[3];
  TRY(input(j, 0, &bias, &seen[0]));
  TRY(input(j, 1, &a, &seen[1]));
  TRY(input(j, 2, &b, &seen[2]));
  const int64_t shape[] = {a->ne[1], b->ne[0]};
  if (seen[0].ndim > 2 || seen[1].ndim != 2 || seen[2].ndim != 2 || a->ne[0] != b->ne[1] ||
      (bias->ne[1] != 1 && bias->ne[1] != shape[0]) ||
      (bias->ne[0] != 1 && bias->ne[0] != shape[1]) || args[3].kind == GW_OPERAND_COMPLEX ||
      args[4].kind == GW_OPERAND_COMPLEX) {
    return misfit(j);
  }
  // Each of these takes the weights as they lie: in rows, or transposed as in nn.Linear.
  tensor* sum = ggml_is_contiguous(b)
                    ? ggml_out_prod(j->ggml, b, ggml_transpose(j->ggml, a))
                    : ggml_mul_mat(j->ggml, compact(j, ggml_transpose(j->ggml, b)), compact(j, a));
  sum = ggml_scale(j->ggml, sum, number(&args[4]));
  if (number(&args[3]) != 0)
    sum = ggml_add(j->ggml, sum, ggml_scale(j->ggml, compact(j, bias), number(&args[3])));
  return output(j, sum, 2, shape);
}

// _softmax(self, dim, half_to_float)
static gw_code softmax(job* j) {
  tensor* x;
  DLTensor seen;
  TRY(input(j, 0, &x, &seen));
  const int64_t rank = seen.ndim > 0 ? seen.ndim : 1;
  const int64_t dim = j->call->args[1].as.integer;
  if (dim < -rank || dim >= rank || j->call->args[2].as.integer != 0) return misfit(j);
  // ggml's runs along the last dimension, so that changes places with `dim`.
  const int axis = (int)(dim < 0 ? -1 - dim : rank - 1 - dim);
  int to[] = {axis, 1, 2, 3};
  to[axis] = 0;
  if (axis != 0) x = ggml_cont(j->ggml, ggml_permute(j->ggml, x, to[0], to[1], to[2], to[3]));
  x = ggml_soft_max(j->ggml, compact(j, x));
  if (axis != 0) x = ggml_cont(j->ggml, ggml_permute(j->ggml, x, to[0], to[1], to[2], to[3]));
  return output(j, x, seen.ndim, seen.shape);
}

static int ends_with(const DLTensor* seen, const gw_operand* sizes) {
  const int64_t first = seen->ndim - (int64_t)sizes->as.list.size;
  int same = first >= 0 && first < seen->ndim;
  for (int64_t dim = first; same && dim < seen->ndim; ++dim)
    same = seen->shape[dim] == sizes->as.list.items[dim - first].as.integer;
  return same;
}

// native_layer_norm(input, normalized_shape, weight, bias, eps) -> (output, mean, rstd)
static gw_code layer_norm(job* j) {
  const gw_operand* args = j->call->args;
  tensor *x, *affine;
  DLTensor seen, other;
  TRY(input(j, 0, &x, &seen));
  if (!ends_with(&seen, &args[1]) || !(number(&args[4]) >= 0)) return misfit(j);
  const int32_t outer = seen.ndim - (int32_t)args[1].as.list.size;
  int64_t width = 1, reduced[GGML_MAX_DIMS];
  for (int32_t dim = 0; dim < seen.ndim; ++dim) {
    reduced[dim] = dim < outer ? seen.shape[dim] : 1;
    width *= seen.shape[dim] / reduced[dim];
  }
  x = ggml_reshape_2d(j->ggml, compact(j, x), width, ggml_nelements(x) / width);
  tensor* y = ggml_norm(j->ggml, x, number(&args[4]));
  for (size_t i = 2; i <= 3; ++i) {
    if (args[i].kind == GW_OPERAND_NONE) continue;
    TRY(input(j, i, &affine, &other));
    if (other.ndim != seen.ndim - outer || !ends_with(&other, &args[1])) return misfit(j);
    y = (i == 2 ? ggml_mul : ggml_add)(j->ggml, y,
                                       ggml_reshape_1d(j->ggml, compact(j, affine), width));
  }
  tensor* mean = ggml_mean(j->ggml, x);
  tensor* variance = ggml_mean(j->ggml, ggml_sqr(j->ggml, ggml_sub(j->ggml, x, mean)));
  tensor* deviation = ggml_sqrt(j->ggml, ggml_scale_bias(j->ggml, variance, 1, number(&args[4])));
  tensor* rstd = ggml_div(j->ggml, ggml_scale_bias(j->ggml, deviation, 0, 1), deviation);
  TRY(output(j, y, seen.ndim, seen.shape));
  TRY(output(j, mean, seen.ndim, reduced));
  return output(j, rstd, seen.ndim, reduced);
}

// gelu(self, *, approximate)
static gw_code gelu(job* j) {
  const gw_bytes mode = j->call->args[1].as.string;
  tensor* x;
  DLTensor seen;
  TRY(input(j, 0, &x, &seen));
  x = compact(j, x);
  if (mode.size == 4 && memcmp(mode.data, "none", 4) == 0)
    return output(j, ggml_gelu_erf(j->ggml, x), seen.ndim, seen.shape);
  if (mode.size != 4 || memcmp(mode.data, "tanh", 4) != 0) return misfit(j);
  // ggml_gelu has this formula, but looks it up in a table of half precision.
  tensor* cubic =
      ggml_mul(j->ggml, x, ggml_scale_bias(j->ggml, ggml_sqr(j->ggml, x), 0.044715F, 1));
  tensor* gate = ggml_tanh(j->ggml, ggml_scale(j->ggml, cubic, 0.7978845608F));
  gate = ggml_scale_bias(j->ggml, gate, 0.5F, 0.5F);
  return output(j, ggml_mul(j->ggml, x, gate), seen.ndim, seen.shape);
}

// ---- The library ----

typedef gw_code (*builder)(job*);
static builder builders[] = {addmm, softmax, layer_norm, gelu};

// Every op's kernel: builds its graph, and computes that.
static gw_code run(gw_kernel_call* call, void* build) {
  enum { kMostNodes = 64 };
  const size_t size =
      kMostNodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(kMostNodes, false);
  job j = {call, ggml_init((struct ggml_init_params){.mem_size = size, .no_alloc = true}), NULL};
  j.graph = ggml_new_graph_custom(j.ggml, kMostNodes, false);
  gw_code code = (*(builder*)build)(&j);
  if (code == GW_OK) {
    ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    ggml_gallocr_t memory = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
    if (!ggml_gallocr_alloc_graph(memory, j.graph) ||
        ggml_backend_graph_compute(cpu, j.graph) != GGML_STATUS_SUCCESS) {
      code = call->fail(call, GW_RESOURCE_EXHAUSTED, "ggml is out of memory");
    }
    ggml_gallocr_free(memory);
    ggml_backend_free(cpu);
  }
  ggml_free(j.ggml);
  return code;
}

const gw_kernel_library* gw_get_kernels(void) {
  static const gw_kernel kernels[] = {{"aten::addmm", run, &builders[0]},
                                      {"aten::_softmax", run, &builders[1]},
                                      {"aten::native_layer_norm", run, &builders[2]},
                                      {"aten::gelu", run, &builders[3]}};
  static const gw_tensor_type type = {"ggml", free, buffers_of, &kFloat32, 1};
  static const gw_conversion conversions[] = {{"host_to_ggml", "ggml", .from_dense = to_ggml},
                                              {"ggml_to_host", "ggml", .to_dense = from_ggml}};
  static const gw_kernel_library library = {GW_KERNEL_ABI_VERSION, kernels, 4, &type, 1,
                                            conversions,           2};
  return &library;
}
