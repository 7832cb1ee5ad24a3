// The functions of TensorFlow's C API that the plugin calls, as X(result, name, parameters).
// tests/bridge/tensorflow/entry_points_test.cc holds them to TensorFlow's headers.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ENTRY_POINTS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ENTRY_POINTS_H_

#define GW_TENSORFLOW_ENTRY_POINTS(X)                                                             \
  X(TF_Tensor*, TF_AllocateTensor, (TF_DataType, const int64_t*, int, size_t))                    \
  X(size_t, TF_DataTypeSize, (TF_DataType))                                                       \
  X(void, TF_DeleteBuffer, (TF_Buffer*))                                                          \
  X(void, TF_DeleteDeviceList, (TF_DeviceList*))                                                  \
  X(void, TF_DeleteGraph, (TF_Graph*))                                                            \
  X(void, TF_DeleteStatus, (TF_Status*))                                                          \
  X(void, TF_DeleteTensor, (TF_Tensor*))                                                          \
  X(int, TF_DeviceListCount, (const TF_DeviceList*))                                              \
  X(const char*, TF_DeviceListName, (const TF_DeviceList*, int, TF_Status*))                      \
  X(const char*, TF_DeviceListType, (const TF_DeviceList*, int, TF_Status*))                      \
  X(TF_Buffer*, TF_GetAllOpList, ())                                                              \
  X(TF_Code, TF_GetCode, (const TF_Status*))                                                      \
  X(TF_Buffer*, TF_GetRegisteredKernelsForOp, (const char*, TF_Status*))                          \
  X(void, TF_GraphGetOpDef, (TF_Graph*, const char*, TF_Buffer*, TF_Status*))                     \
  X(const char*, TF_Message, (const TF_Status*))                                                  \
  X(TF_Buffer*, TF_NewBuffer, ())                                                                 \
  X(TF_Graph*, TF_NewGraph, ())                                                                   \
  X(TF_Status*, TF_NewStatus, ())                                                                 \
  X(void, TF_StringCopy, (TF_TString*, const char*, size_t))                                      \
  X(const char*, TF_StringGetDataPointer, (const TF_TString*))                                    \
  X(size_t, TF_StringGetSize, (const TF_TString*))                                                \
  X(void*, TF_TensorData, (const TF_Tensor*))                                                     \
  X(const char*, TF_Version, ())                                                                  \
  X(TF_Tensor*, TFE_AllocateHostTensor,                                                           \
    (TFE_Context*, TF_DataType, const int64_t*, int, TF_Status*))                                 \
  X(TFE_ContextDevicePlacementPolicy, TFE_ContextGetDevicePlacementPolicy, (TFE_Context*))        \
  X(TFE_Executor*, TFE_ContextGetExecutorForThread, (TFE_Context*))                               \
  X(void, TFE_ContextGetFunctionDef, (TFE_Context*, const char*, TF_Buffer*, TF_Status*))         \
  X(unsigned char, TFE_ContextHasFunction, (TFE_Context*, const char*))                           \
  X(TF_DeviceList*, TFE_ContextListDevices, (TFE_Context*, TF_Status*))                           \
  X(void, TFE_ContextOptionsSetConfig, (TFE_ContextOptions*, const void*, size_t, TF_Status*))    \
  X(void, TFE_ContextOptionsSetDevicePlacementPolicy,                                             \
    (TFE_ContextOptions*, TFE_ContextDevicePlacementPolicy))                                      \
  X(void, TFE_ContextSetExecutorForThread, (TFE_Context*, TFE_Executor*))                         \
  X(void, TFE_ContextSetRunEagerOpAsFunction, (TFE_Context*, unsigned char, TF_Status*))          \
  X(void, TFE_ContextSetThreadLocalDevicePlacementPolicy,                                         \
    (TFE_Context*, TFE_ContextDevicePlacementPolicy))                                             \
  X(void, TFE_DeleteContext, (TFE_Context*))                                                      \
  X(void, TFE_DeleteContextOptions, (TFE_ContextOptions*))                                        \
  X(void, TFE_DeleteExecutor, (TFE_Executor*))                                                    \
  X(void, TFE_DeleteOp, (TFE_Op*))                                                                \
  X(void, TFE_DeleteTensorHandle, (TFE_TensorHandle*))                                            \
  X(void, TFE_Execute, (TFE_Op*, TFE_TensorHandle**, int*, TF_Status*))                           \
  X(bool, TFE_ExecutorIsAsync, (TFE_Executor*))                                                   \
  X(void, TFE_ExecutorWaitForAllPendingNodes, (TFE_Executor*, TF_Status*))                        \
  X(TF_Buffer*, TFE_GetServerDef, (const char*, TF_Status*))                                      \
  X(void, TFE_HostAddressSpace, (TFE_Context*, TF_Buffer*))                                       \
  X(TFE_Context*, TFE_NewContext, (const TFE_ContextOptions*, TF_Status*))                        \
  X(TFE_ContextOptions*, TFE_NewContextOptions, ())                                               \
  X(TFE_Executor*, TFE_NewExecutor, (bool, bool, int))                                            \
  X(TFE_Op*, TFE_NewOp, (TFE_Context*, const char*, TF_Status*))                                  \
  X(TFE_TensorHandle*, TFE_NewTensorHandleFromDeviceMemory,                                       \
    (TFE_Context*, const char*, TF_DataType, const int64_t*, int, void*, size_t,                  \
     void (*)(void*, size_t, void*), void*, TF_Status*))                                          \
  X(TFE_TensorHandle*, TFE_NewTensorHandleFromTensor, (TFE_Context*, TF_Tensor*, TF_Status*))     \
  X(void, TFE_OpAddInput, (TFE_Op*, TFE_TensorHandle*, TF_Status*))                               \
  X(int, TFE_OpGetFlatInputCount, (const TFE_Op*, TF_Status*))                                    \
  X(void, TFE_OpSetAttrValueProto, (const TFE_Op*, const char*, const void*, size_t, TF_Status*)) \
  X(void, TFE_OpSetDevice, (TFE_Op*, const char*, TF_Status*))                                    \
  X(const char*, TFE_TensorHandleBackingDeviceName, (TFE_TensorHandle*, TF_Status*))              \
  X(TFE_TensorHandle*, TFE_TensorHandleCopySharingTensor, (TFE_TensorHandle*, TF_Status*))        \
  X(TFE_TensorHandle*, TFE_TensorHandleCopyToDevice,                                              \
    (TFE_TensorHandle*, TFE_Context*, const char*, TF_Status*))                                   \
  X(TF_DataType, TFE_TensorHandleDataType, (TFE_TensorHandle*))                                   \
  X(const char*, TFE_TensorHandleDeviceName, (TFE_TensorHandle*, TF_Status*))                     \
  X(void*, TFE_TensorHandleDevicePointer, (TFE_TensorHandle*, TF_Status*))                        \
  X(int64_t, TFE_TensorHandleDim, (TFE_TensorHandle*, int, TF_Status*))                           \
  X(void, TFE_TensorHandleGetStatus, (TFE_TensorHandle*, TF_Status*))                             \
  X(int, TFE_TensorHandleNumDims, (TFE_TensorHandle*, TF_Status*))                                \
  X(TF_Tensor*, TFE_TensorHandleResolve, (TFE_TensorHandle*, TF_Status*))                         \
  X(int64_t, TFE_TensorHandleNumElements, (TFE_TensorHandle*, TF_Status*))

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ENTRY_POINTS_H_
