"""Python imports this as it starts. It adapts torch and the kit to the emulator, as each is imported."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder


def adapt_torch(torch):
    ctypes.CDLL(os.path.join(os.environ["EMULATOR_BUILD"], "kernels.so")).replace_cuda_kernels()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)

    # There is no NVML. torch counts GPUs with it, because that does not initialise CUDA before a fork.
    torch.cuda._raw_device_count_nvml = lambda: int(os.environ["EMULATOR_GPUS"])

    # CUDA 13 has dropped the V100. Pose as a build for CUDA 12, which is what its owners install.
    architectures = torch._C._cuda_getArchFlags
    torch._C._cuda_getArchFlags = lambda: f"sm_70 {architectures()}"

    # torch.compile traces the forward and backward graphs as usual, but Triton's kernels cannot run.
    def without_inductor(self, graph, inputs, **options):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = without_inductor


def adapt_kit(hardware):
    hardware.GPU_DRIVERS = ("/dev/null",)  # a file that exists


class AfterImport:
    adapters = {"torch": adapt_torch, "hpcai_kit.launcher.hardware": adapt_kit}

    def find_spec(self, name, path, target=None):
        if name not in self.adapters or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module):
            load(module)
            self.adapters[name](module)

        spec.loader.exec_module = load_and_adapt
        return spec


sys.meta_path.insert(0, AfterImport())
