# Builds the emulator into $(BUILD). tests/cuda/run calls this.
ROOT := $(abspath ../../..)
VENV := $(BUILD)/venv
SITE = $$(echo $(VENV)/lib/python3*/site-packages)
COMPILE = g++ -std=c++20 -shared -fPIC -Wall -isystem $(SITE)/nvidia/cu13/include

all: $(BUILD)/libcuda.so.1 $(BUILD)/kernels.so

# torch's CUDA build (5.5 GB) and NVIDIA's headers. Every other package comes from the project's .venv.
$(VENV)/bin/hpcai:
	echo "Installing torch's CUDA build into $(VENV). This happens once."
	$(MAKE) -C $(ROOT) setup >/dev/null
	$(ROOT)/.venv/bin/python -m venv $(VENV)
	$(VENV)/bin/pip install --quiet torch==2.14.1 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
	printf '%s\n' $(ROOT)/.venv/lib/python3*/site-packages $(ROOT) >$(SITE)/project.pth
	printf '#!/usr/bin/env python\nfrom hpcai_kit.cli import main\nmain()\n' >$@
	chmod +x $@

$(BUILD)/libcuda.so.1: runtime.cpp nccl.cpp | $(VENV)/bin/hpcai
	$(COMPILE) -O2 -isystem $(SITE)/nvidia/nccl/include -isystem $(SITE)/torch/include \
	    -Wl,-soname,libcuda.so.1 -o $@ $^

$(BUILD)/kernels.so: kernels.cpp | $(VENV)/bin/hpcai
	$(COMPILE) -O1 -isystem $(SITE)/torch/include -o $@ $^ -L$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu
