# docs/docker.md has the commands. The torch wheels bring their own CUDA libraries, so a plain
# Python image is enough. A base that has torch already, such as NVIDIA's, keeps it and its apex.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# cu126 (GTX 9xx to RTX 40), cu130 (RTX 20 to RTX 50) or cpu
ARG TORCH_VARIANT=cu126
# For a mirror of your own; unset otherwise.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ARG PIP_NO_CACHE_DIR=1

WORKDIR /opt/solotron
COPY pyproject.toml constraints.txt start.py docker/dependencies.py ./
COPY app/launcher app/launcher
COPY model/machine/gpus.py model/machine/windows.py model/machine/
COPY mpu_compat/messages.py mpu_compat/
RUN python3 dependencies.py "${TORCH_VARIANT}"

COPY README.md NOTICE ./
COPY mpu_compat mpu_compat
COPY model model
COPY solotron solotron
COPY app app
RUN .venv/bin/python -m pip install --no-deps . \
    && useradd --uid 10001 --create-home solotron \
    && install -d -o solotron -g solotron /models /data

ENV PATH=/opt/solotron/.venv/bin:${PATH} \
    HF_HOME=/models/huggingface \
    NUMBA_CACHE_DIR=/models/kernels \
    SOLOTRON_HOME=/data \
    SOLOTRON_HOST=0.0.0.0 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /data
VOLUME ["/models", "/data"]
EXPOSE 7860
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 7860, timeout=20); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["solotron"]
CMD []
