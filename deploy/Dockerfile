# From the repository's root:
#   docker build -f deploy/Dockerfile -t moeserve:0.1.0 .
#   docker build -f deploy/Dockerfile -t moeserve-vllm:0.1.0 --target vllm .

FROM python:3.12-slim-bookworm AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY moeserve moeserve
RUN pip wheel --no-deps --wheel-dir /wheel .


FROM vllm/vllm-openai:v0.36.0 AS vllm
COPY --from=wheel /wheel /wheel
RUN python3 -m pip install --no-cache-dir /wheel/*.whl \
 && useradd --non-unique --uid 1000 --create-home moeserve \
 && install -d -o 1000 /cache
ENV HOME=/home/moeserve HF_HOME=/cache/huggingface
WORKDIR /home/moeserve
USER 1000


FROM python:3.12-slim-bookworm AS pool
# torch's wheels bring CUDA with them. Triton needs a C compiler when it first runs a kernel.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
ARG TORCH_VERSION=2.13.0
# The chart's image.rayVersion must say the same.
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir "torch==$TORCH_VERSION" "ray[serve]==$RAY_VERSION"
ARG EXTRAS=server
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir "$(echo /wheel/*.whl)[$EXTRAS]" \
 && useradd --uid 1000 --create-home moeserve \
 && install -d -o 1000 /cache
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /home/moeserve
USER 1000
# Without this file, Ray's head asks the clouds' metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
ENTRYPOINT ["moeserve"]
CMD ["--help"]
