# From the repository's root: docker build -f deploy/Dockerfile -t tracegrade:0.1.0 .
FROM python:3.13-slim AS build
ARG EXTRAS=anthropic,kafka
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/tracegrade \
 && python -m pip --python /opt/tracegrade/bin/python install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --home-dir /var/lib/tracegrade tracegrade \
 && install -d -o 10001 -g 10001 -m 0700 /var/lib/tracegrade
COPY --from=build /opt/tracegrade /opt/tracegrade
# The data directory is below the volume's root, so that the collector owns it and can make it private.
ENV PATH=/opt/tracegrade/bin:$PATH \
    TRACEGRADE_GRPC_ADDRESS=0.0.0.0:4317 \
    TRACEGRADE_HTTP_ADDRESS=0.0.0.0:4318 \
    TRACEGRADE_DATA_DIR=/var/lib/tracegrade/data
USER 10001:10001
WORKDIR /etc/tracegrade
VOLUME /var/lib/tracegrade
EXPOSE 4317 4318
ENTRYPOINT ["tracegrade"]
CMD ["serve"]
