# Adds epstress to a serving image, and changes nothing that the image has. Linted, NOT BUILT.
#   docker build -f cluster/Dockerfile --build-arg SERVING_IMAGE=... -t serving-epstress .
ARG SERVING_IMAGE
# hadolint ignore=DL3006
FROM ${SERVING_IMAGE}

COPY pyproject.toml README.md /tmp/epstress/
COPY scenarios /tmp/epstress/scenarios
COPY stress /tmp/epstress/stress

# Every installed package is pinned, so a conflict fails the build and upgrades nothing.
# The `lab` extra is Ray's Jobs API, which KubeRay submits through.
# hadolint ignore=DL3013
RUN python3 -m pip list --format=freeze --exclude epstress > /tmp/installed.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/installed.txt '/tmp/epstress[lab]' \
    && rm -rf /tmp/epstress /tmp/installed.txt \
    && python3 -m stress check two-hosts-rdma

# A serving image's entry point would start its server in place of Ray.
ENTRYPOINT []
CMD ["epstress", "--help"]
