# One image for the head, the nodes and the front, since all must run the same graphferry. From the repository's root:
#   docker build --tag graphferry . && docker build --tag graphferry-ray deploy
ARG BASE_IMAGE=graphferry

FROM ${BASE_IMAGE}
USER root
# KubeRay's probes use wget and the agent from ray[default], and its login shell forgets PATH.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -r /var/lib/apt/lists \
    && pip install --no-cache-dir "ray[default]==2.61.0" \
    && ln -s /opt/graphferry/bin/ray /usr/local/bin/ray \
    && install -d -o 10001 -g 10001 /home/ray \
    && echo "provider: {type: local}" > /home/ray/ray_bootstrap_config.yaml
COPY --chmod=755 start.sh /usr/local/bin/start
# With that file in HOME, a head does not ask the metadata services which cloud it is in. With usage reports turned
# off it would still send one to say so, unless their address is none.
ENV HOME=/home/ray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    RAY_AUTH_MODE=token \
    GRAPHFERRY_NODE_DIR=/data/node
USER 10001:10001
ENTRYPOINT ["start"]
CMD ["front"]
