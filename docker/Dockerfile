# From the repository's root: docker build -f docker/Dockerfile -t gangline .
# BASE is any Debian or Ubuntu image whose python3 is 3.11 or later, with venv and its headers.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
RUN python3 -m venv /opt/gangline
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY native native
COPY coord coord
COPY client client
RUN /opt/gangline/bin/pip install --no-cache-dir .

FROM ${BASE}
COPY --from=build /opt/gangline /opt/gangline
COPY docker/worker.py /opt/gangline/
# The coordinator refuses to listen on every address until GANGLINE_TOKEN is set.
ENV PATH=/opt/gangline/bin:$PATH \
    GANGLINE_SERVE_HOST=0.0.0.0 \
    GANGLINE_SERVE_PORT=29470
USER 10001:10001
EXPOSE 29470
HEALTHCHECK --interval=5s --timeout=3s --start-period=10s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GANGLINE_SERVE_PORT'])); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
CMD ["gangline", "serve"]
