# For GPUs or the CPU:  docker build --tag graphferry .
# For the CPU alone:    docker build --tag graphferry:cpu --target cpu .
# Any Debian-like image with Python 3.11 to 3.13 and its venv module will do as the base.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
RUN python3 -m venv /opt/graphferry \
    && useradd --uid 10001 --no-create-home --home-dir /data --shell /usr/sbin/nologin graphferry \
    && install -d -o graphferry -g graphferry /data
ENV PATH=/opt/graphferry/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    GRAPHFERRY_HOST=0.0.0.0 \
    GRAPHFERRY_PORT=8000 \
    GRAPHFERRY_GRPC_PORT=8001 \
    GRAPHFERRY_MAKE_KEY=on \
    GRAPHFERRY_DATA_DIR=/data \
    ORT_DISABLE_TELEMETRY=1
WORKDIR /data
VOLUME /data
EXPOSE 8000 8001
HEALTHCHECK --interval=15s --timeout=5s --start-period=90s \
    CMD ["python", "-I", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GRAPHFERRY_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["graphferry"]
CMD ["serve"]

# In each target the locked packages come first, so that a change to the code does not fetch them again.
FROM base AS cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY requirements/runtime.txt /opt/graphferry/
RUN cd /opt/graphferry \
    && pip install --no-deps --index-url "$TORCH_CPU_INDEX" "$(grep -o '^torch==[^ ]*' runtime.txt)" \
    && grep -Ev '^(torch=|triton=|nvidia-|cuda-|onnxruntime)' runtime.txt \
        | pip install --no-deps --requirement /dev/stdin "$(grep -o '^onnxruntime==[^ ]*' runtime.txt)"
COPY . /usr/src/graphferry
RUN pip install --no-deps /usr/src/graphferry
USER 10001:10001

FROM base AS gpu
COPY requirements/runtime.txt /opt/graphferry/
# CUDA and cuDNN come from wheels. Only the driver comes from the host.
RUN pip install --no-deps --requirement /opt/graphferry/runtime.txt \
    && find /opt/graphferry -type d -path '*/site-packages/nvidia/*/lib' > /etc/ld.so.conf.d/graphferry.conf \
    && ldconfig
COPY . /usr/src/graphferry
RUN pip install --no-deps /usr/src/graphferry
# GKE mounts the driver there, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
