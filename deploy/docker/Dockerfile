# From the top of the checkout: docker build -f deploy/docker/Dockerfile -t nats-custody:local .
FROM python:3.15-slim AS build
WORKDIR /src
COPY pyproject.toml README.md requirements-dev.lock ./
COPY nats_sinks nats_sinks
COPY sinks sinks
COPY profiles profiles
# The lock installs nothing here. It holds the dependencies to the versions that were tested.
RUN python -m venv /opt/nats-custody \
    && /opt/nats-custody/bin/pip install --no-cache-dir --constraint requirements-dev.lock ".[all]"

FROM python:3.15-slim
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --no-log-init --shell /usr/sbin/nologin nats-custody \
    && install -d -o 10001 -g 10001 -m 0700 /var/lib/nats-custody /var/lib/nats-custody-data
COPY --from=build /opt/nats-custody /opt/nats-custody
ENV PATH=/opt/nats-custody/bin:$PATH \
    STATE_DIRECTORY=/var/lib/nats-custody \
    NATS_SINKS_METRICS_LISTEN=0.0.0.0:9108
USER 10001:10001
VOLUME ["/var/lib/nats-custody", "/var/lib/nats-custody-data"]
EXPOSE 9108
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9108); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["nats-sink"]
CMD ["run", "/etc/nats-custody/nats-sink.toml"]
