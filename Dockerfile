FROM python:3.11-slim AS build
# Add the extras that your environments require, as in --build-arg EXTRAS=postgres,mcp,sandbox,math
ARG EXTRAS=postgres
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY clients/python/rollout_client clients/python/rollout_client
COPY rollout_service rollout_service
RUN python -m venv /opt/rollout \
    && /opt/rollout/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /data rollout
COPY --from=build /opt/rollout /opt/rollout
# A non-loopback ROLLOUT_HOST makes ROLLOUT_API_KEY mandatory.
ENV PATH=/opt/rollout/bin:$PATH ROLLOUT_HOST=0.0.0.0 HOME=/data HF_HUB_DISABLE_TELEMETRY=1
# Kubernetes can verify runAsNonRoot only for a numeric user.
USER 10001:10001
# /data holds the default SQLite store, and the Hugging Face and tokenizer caches in /data/.cache.
WORKDIR /data
EXPOSE 8700
HEALTHCHECK --interval=5s --start-period=60s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('ROLLOUT_PORT', 8700))); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
# tini forwards signals, and reaps the orphaned processes of environments and sandboxes.
ENTRYPOINT ["tini", "--", "rollout"]
CMD ["serve"]
