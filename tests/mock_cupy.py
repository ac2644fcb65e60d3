"""A NumPy-based mock of the part of CuPy that probpde uses, so that the GPU code can be tested without a GPU.

As in CuPy, its arrays neither mix with NumPy arrays nor convert to them implicitly. Its kernels execute their C source.
"""

import contextlib
import re
from types import SimpleNamespace

import numpy as np
import scipy.linalg
from numpy.lib.mixins import NDArrayOperatorsMixin

launches = []
"""The name of each routine that was called."""


def _unwrap_arrays(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap_arrays, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was passed to a device operation")
    return value.data if isinstance(value, DeviceArray) else value


def _wrap_array(value):
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _wrap_function(function):
    def launch_function(*args, **kwargs):
        launches.append(function.__name__)
        unwrapped_kwargs = {name: _unwrap_arrays(value) for name, value in kwargs.items()}
        return _wrap_array(function(*_unwrap_arrays(args), **unwrapped_kwargs))

    return launch_function


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, data):
        self.data = data

    def __array__(self, *_, **__):
        raise TypeError("a device array was implicitly converted to a host array")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert method == "__call__"
        return _wrap_function(ufunc)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _wrap_function(function)(*args, **kwargs)

    def __getattr__(self, name):
        if name not in {"T", "any", "copy", "ndim", "reshape", "shape", "size", "sum", "swapaxes", "transpose"}:
            raise AttributeError(name)
        attribute = getattr(self.data, name)
        return _wrap_function(attribute) if callable(attribute) else _wrap_array(attribute)

    def __getitem__(self, index):
        return _wrap_array(self.data[_unwrap_arrays(index)])

    def __setitem__(self, index, value):
        self.data[_unwrap_arrays(index)] = _unwrap_arrays(value)

    def __len__(self):
        return len(self.data)

    def __bool__(self):
        return bool(self.data)


def _compile_elementwise_kernel(input_declarations, output_declaration, source, name):
    """Without their type declarations, the generated C statements are valid Python."""
    input_names = re.findall(r"float64 (\w+)", input_declarations)
    output_name = output_declaration.split()[1]
    code = compile(source.replace("const double ", ""), name, "exec")

    def run_kernel(*arrays):
        namespace = dict(zip(input_names, arrays, strict=True), exp=np.exp, sqrt=np.sqrt, fmax=np.fmax, fmin=np.fmin)
        exec(code, namespace)
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return np.zeros(shape) + namespace[output_name]

    return _wrap_function(run_kernel)


def create_modules():
    """Return the entries to add to `sys.modules`."""
    linalg = SimpleNamespace(solve_triangular=_wrap_function(scipy.linalg.solve_triangular))
    cupyx = SimpleNamespace(errstate=lambda linalg: contextlib.nullcontext(), scipy=SimpleNamespace(linalg=linalg))
    cupy = SimpleNamespace(
        asarray=lambda array: array if isinstance(array, DeviceArray) else DeviceArray(np.array(array)),
        asnumpy=lambda array: _unwrap_arrays(array).copy(),
        zeros=_wrap_function(np.zeros),
        ElementwiseKernel=_compile_elementwise_kernel,
        linalg=SimpleNamespace(cholesky=_wrap_function(np.linalg.cholesky)),
        cuda=SimpleNamespace(Device=lambda: SimpleNamespace(synchronize=lambda: None)),
    )
    return {"cupy": cupy, "cupyx": cupyx, "cupyx.scipy": cupyx.scipy, "cupyx.scipy.linalg": linalg}
