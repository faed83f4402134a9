#!/usr/bin/env bash
# Runs the Redis tests on each supported server: alone, and as Sentinel, Cluster and Ring.
# Redis 7.0 is Debian 12's redis-server. micromamba installs the others from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
export CI=true # a missing server fails a test instead of skipping it
cache=${XDG_CACHE_HOME:-$HOME/.cache}/oncekey-servers

servers=(redis-server)
for package in redis-server=6.2 redis-server=8 valkey-server; do
  prefix=$cache/${package/=/-}
  [ -d "$prefix" ] || micromamba create -y -q -p "$prefix" -c conda-forge --override-channels "$package"
  servers+=("$prefix/bin/${package%=*}")
done

failed=0
for server in "${servers[@]}"; do
  "$server" --version
  export ONCEKEY_TEST_REDIS=$server
  go test -count=1 ./backend/goredis || failed=1
  go -C integration test -count=1 -run 'TestContract|TestFaults' ./faults || failed=1
done
exit $failed
