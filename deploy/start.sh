#!/bin/sh
# start head | node [FLAG...] | front [FLAG...]. GRAPHFERRY_RAY is the head's HOST:PORT.
set -eu
role=$1
shift

case $role in
head)
    exec ray start --block --head --port "${GRAPHFERRY_RAY##*:}" --num-cpus 0 --num-gpus 0 --include-dashboard false "$@"
    ;;
node)
    exec ray start --block --address "$GRAPHFERRY_RAY" "$@"
    ;;
front)
    # The server joins the cluster through a node of its own, which has no workers. That node ends with the head.
    while :; do
        ray start --block --address "$GRAPHFERRY_RAY" --num-cpus 0 --num-gpus 0 || sleep 2
    done &
    exec graphferry serve "$@"
    ;;
*)
    echo "start: expected head, node or front, got $role" >&2
    exit 2
    ;;
esac
