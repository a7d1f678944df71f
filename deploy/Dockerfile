# From the repository's root:
#   docker build -f deploy/Dockerfile --target api -t vlmfarm-api:0.1.0 .
#   docker build -f deploy/Dockerfile --target worker -t vlmfarm-worker:0.1.0 .

FROM python:3.14-slim-trixie AS build
RUN pip install --no-cache-dir uv && uv venv /opt/vlmfarm
ENV VIRTUAL_ENV=/opt/vlmfarm UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src
COPY . .

FROM build AS build-api
RUN --mount=type=cache,target=/root/.cache/uv uv pip install ".[api]"

FROM build AS build-worker
RUN --mount=type=cache,target=/root/.cache/uv uv pip install --torch-backend cpu ".[worker]"

FROM python:3.14-slim-trixie AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /data vlmfarm
ENV PATH=/opt/vlmfarm/bin:$PATH VLMFARM_DATA_DIR=/data
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["tini", "--", "vlmfarm"]

# No torch and no OpenVINO.
FROM runtime AS api
COPY --from=build-api /opt/vlmfarm /opt/vlmfarm
EXPOSE 8000
CMD ["api", "--host", "0.0.0.0", "--port", "8000"]

FROM runtime AS worker
COPY --from=build-worker /opt/vlmfarm /opt/vlmfarm
# The installed package is read-only, so the solver's compiled kernels are kept here.
ENV NUMBA_CACHE_DIR=/data/numba
CMD ["worker"]
