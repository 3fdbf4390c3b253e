# The `sampan` command, with a C compiler and the server. docs/installing.md says how to run it.
FROM python:3.13-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=serve
COPY . /tmp/sampan
RUN pip install --no-cache-dir "/tmp/sampan[$EXTRAS]" && rm -rf /tmp/sampan

# Kernels are built at run time, for the processor that the container finds. The cache's folder is
# made here so that a volume mounted on it belongs to the user.
RUN useradd --create-home --uid 1000 sampan \
    && install --directory --owner sampan --group sampan /data /home/sampan/.cache
USER sampan
WORKDIR /data

EXPOSE 9999
ENTRYPOINT ["sampan"]
