# Any Debian-like image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
# The locked packages come first, so that a change to the code does not fetch CUDA again.
COPY requirements/runtime.txt ./
RUN python3 -m venv /opt/graphferry \
    && /opt/graphferry/bin/pip install --no-deps --requirement runtime.txt
COPY pyproject.toml README.md LICENSE ./
COPY graphferry graphferry
COPY app app
COPY engine engine
RUN /opt/graphferry/bin/pip install --no-deps .

FROM ${BASE_IMAGE}
COPY --from=build /opt/graphferry /opt/graphferry
# CUDA and cuDNN come from PyTorch's wheels. Only the driver comes from the host, under --gpus all.
RUN find /opt/graphferry -type d -path '*/site-packages/nvidia/*/lib' > /etc/ld.so.conf.d/graphferry.conf \
    && ldconfig \
    && useradd --uid 10001 --no-create-home --home-dir /data --shell /usr/sbin/nologin graphferry \
    && install -d -o graphferry -g graphferry /data
ENV PATH=/opt/graphferry/bin:$PATH \
    GRAPHFERRY_HOST=0.0.0.0 \
    GRAPHFERRY_PORT=8000 \
    GRAPHFERRY_MAKE_KEY=on \
    GRAPHFERRY_DATA_DIR=/data \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    ORT_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=90s \
    CMD ["python", "-I", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GRAPHFERRY_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["graphferry"]
CMD ["serve"]
