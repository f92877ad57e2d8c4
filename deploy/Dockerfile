# One image for the head, the nodes and the front, since all must run the same graphferry. From the repository's root:
#   docker build --tag graphferry . && docker build --tag graphferry-ray deploy
ARG BASE_IMAGE=graphferry

FROM ${BASE_IMAGE}
USER root
# KubeRay's probes use wget and the agent from ray[default], and a login shell would forget PATH.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -r /var/lib/apt/lists \
    && pip install --no-cache-dir "ray[default]==2.61.0" \
    && echo 'PATH=/opt/graphferry/bin:$PATH' > /etc/profile.d/graphferry.sh \
    && install -d -o 10001 -g 10001 /home/ray \
    && echo "provider: {type: local}" > /home/ray/ray_bootstrap_config.yaml
COPY --chmod=755 quiet_ray.py /opt/graphferry/bin/ray
COPY --chmod=755 start.sh /usr/local/bin/start
# With that file in HOME, a head does not ask the metadata services which cloud it is in.
ENV HOME=/home/ray \
    RAY_AUTH_MODE=token \
    GRAPHFERRY_NODE_DIR=/data/node
USER 10001:10001
ENTRYPOINT ["start"]
CMD ["front"]
