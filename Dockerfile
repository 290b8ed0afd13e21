# docker build --tag tokenway:0.1.0-gpu .
# docker build --tag tokenway:0.1.0-gateway --target gateway .

# Without torch, for use with --upstream. The Python is that of vLLM's image.
FROM python:3.14-slim-trixie AS gateway

RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[otel]"
# The same ids as the user in vLLM's image, so that all can share one cache.
RUN useradd --uid 2000 --gid 0 --home-dir /cache --no-create-home tokenway \
    && install --directory --owner 2000 --group 0 --mode 775 /cache /state

USER 2000:0
ENV HOME=/cache HF_HOME=/cache/huggingface TOKENWAY_HOST=0.0.0.0 TOKENWAY_PORT=8000
# The store is not in /cache, which servers share and people clear.
ENV XDG_STATE_HOME=/state
VOLUME /state
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['TOKENWAY_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenway", "serve"]


# With vLLM in the process. The last stage is the default.
FROM vllm/vllm-openai:v0.36.0 AS gpu

# No extras: the image has vLLM and OpenTelemetry, and its own torch and CUDA builds must stay.
RUN --mount=type=bind,target=/src \
    uv pip install --system --no-cache --constraint /src/constraints.txt /src
RUN install --directory --owner 2000 --group 0 --mode 775 /cache /state

USER 2000:0
# Compiled kernels go under HOME, so one volume keeps them and the weights.
ENV HOME=/cache HF_HOME=/cache/huggingface TOKENWAY_HOST=0.0.0.0 TOKENWAY_PORT=8000
ENV XDG_STATE_HOME=/state
VOLUME /state
# As long as the health check allows for a start.
ENV VLLM_ENGINE_READY_TIMEOUT_S=1800
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['TOKENWAY_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenway", "serve"]
