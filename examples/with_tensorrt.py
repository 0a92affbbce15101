"""Builds and runs a TensorRT engine for the examples. It needs `pip install tensorrt` and a GPU."""

import numpy as np

import ferrule

try:
    import tensorrt as trt
except ImportError as error:
    raise SystemExit(f"error: TensorRT's Python package is needed: {error}") from None

LOGGER = trt.Logger(trt.Logger.WARNING)
BUILDER = trt.Builder(LOGGER)


def new_network():
    """A strongly typed one, which is the only kind in TensorRT 11."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return BUILDER.create_network(0 if flag is None else 1 << int(flag))


def run(network, inputs):
    """Each output, flat and as large as its upper bound. A size tensor says how much is used."""
    config, profile = BUILDER.create_builder_config(), BUILDER.create_optimization_profile()
    for name, array in inputs.items():
        profile.set_shape(name, array.shape, array.shape, array.shape)
    config.add_optimization_profile(profile)
    plan = BUILDER.build_serialized_network(network, config)
    if plan is None:
        raise SystemExit("error: TensorRT could not build the network")
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()

    tensors = {name: ferrule.Tensor.from_numpy(array, "cuda") for name, array in inputs.items()}
    for name, array in inputs.items():
        context.set_input_shape(name, array.shape)
    outputs = [network.get_output(i).name for i in range(network.num_outputs)]
    for name in outputs:
        dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        length = context.get_max_output_size(name) // dtype.itemsize
        tensors[name] = ferrule.Tensor((length,), dtype, "cuda")
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.address)
    if not context.execute_async_v3(0):
        raise SystemExit("error: TensorRT could not run the engine")
    return {name: tensors[name].numpy() for name in outputs}
