# The image of the pipeline's steps: the worker's, and a Redis for the private queue of `forebay extract`.
ARG WORKER_IMAGE=forebay-worker:0.1.0

FROM ${WORKER_IMAGE}
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server && rm -rf /var/lib/apt/lists/*
USER 10001:10001
