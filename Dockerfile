# One image for the scheduler, the workers and the client. docs/clusters.md says how docker-compose.yml uses it.
FROM python:3.13-slim

COPY pyproject.toml README.md /usr/src/dmlx/
COPY dmlx /usr/src/dmlx/dmlx
RUN pip install --no-cache-dir "/usr/src/dmlx[s3,onnx]"

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 1000 dmlx \
    && install --directory --owner dmlx --group dmlx /srv/data /var/cache/dmlx
USER 1000
WORKDIR /srv/data

# Kernels are compiled for the processor that builds the image. A container on another kind of processor compiles its
# own as it needs them, which is why the folder stays writable.
ENV DMLX_CACHE_DIR=/var/cache/dmlx
RUN dmlx compile

EXPOSE 8786 8787
CMD ["dmlx", "--help"]
