# Adds epstress to a serving image, and changes nothing that the image has. Linted, NOT BUILT.
#   docker build -f cluster/Dockerfile --build-arg SERVING_IMAGE=... -t serving-epstress .
ARG SERVING_IMAGE
# hadolint ignore=DL3006
FROM ${SERVING_IMAGE}

# KubeRay's probes call `wget` unless both it and Ray are recent, and the RDMA probe calls perftest.
# Every installed package is pinned, so that a conflict fails the build and the verbs libraries stay.
# hadolint ignore=DL3008,SC2086
RUN lacking="$(command -v wget >/dev/null || echo wget) $(command -v ib_write_bw >/dev/null || echo perftest)" \
    && if [ "$lacking" != " " ]; then \
        dpkg-query --show --showformat 'Package: ${Package}\nPin: version ${Version}\nPin-Priority: 1001\n\n' > /tmp/pins \
        && apt-get update \
        && apt-get install --yes --no-install-recommends --no-remove -o Dir::Etc::Preferences=/tmp/pins $lacking \
        && rm -rf /tmp/pins /var/lib/apt/lists/*; \
    fi
# KubeRay's submitter calls `python`. Through a link, a virtual environment would lose its packages.
RUN command -v python || { printf '#!/bin/sh\nexec python3 "$@"\n' > /usr/local/bin/python \
        && chmod +x /usr/local/bin/python; }

COPY pyproject.toml README.md /tmp/epstress/
COPY cluster/install.py /tmp/epstress/cluster/
COPY scenarios /tmp/epstress/scenarios
COPY stress /tmp/epstress/stress

RUN PIP_NO_CACHE_DIR=1 python3 /tmp/epstress/cluster/install.py \
    && rm -rf /tmp/epstress \
    && python3 -m stress check two-hosts-rdma

# A serving image's entry point would start its server in place of Ray.
ENTRYPOINT []
CMD ["epstress", "--help"]
