# BASE is any Debian or Ubuntu image with Python 3.11 or newer in its packages. The default is for
# CUDA, and is a devel image because DeepSpeed looks for nvcc. docs/install.md has the CPU build.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# The compiler is for torch.compile.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 LANG=C.UTF-8
WORKDIR /opt/mindtrain

# Three layers, so that a change to the code installs nothing again.
ARG TORCH_INDEX=
COPY constraints.txt .
RUN python3 -m venv /opt/venv \
    && pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$(grep ^torch== constraints.txt)"

# nvidia-ml-py lets MLflow record the GPUs' use.
ARG EXTRAS="deepspeed fairscale adamw8bit gguf hdf5 ui"
COPY setup.cfg docker/requirements.py ./
RUN python requirements.py $EXTRAS > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt nvidia-ml-py

COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY mindtrain mindtrain
RUN pip install --no-deps .

# Give your own id, and what the run writes into a mounted folder is yours.
ARG UID=1000
RUN useradd --create-home --non-unique --uid "$UID" trainer \
    && install --directory --owner trainer /workspace /workspace/runs /home/trainer/.cache
# Ubuntu has a user of its own with id 1000, whose home would win.
ENV HOME=/home/trainer
USER trainer
WORKDIR /workspace
# With no shell in between, `docker stop` reaches the trainer, which saves a checkpoint.
ENTRYPOINT ["mindtrain"]
CMD ["--help"]
