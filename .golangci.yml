version: "2"

formatters:
  enable: [gofmt]

linters:
  default: none
  enable: [bodyclose, depguard, errcheck, errorlint, govet, ineffassign, misspell, nolintlint, staticcheck, unconvert, unused]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {linters: [errcheck], source: "defer .*\\.Unlock\\(\\)"}
  settings:
    # Imports point down the list in docs/architecture.md, never up.
    depguard:
      rules:
        contract:
          files: ["${base-path}/backend/*.go", "**/internal/lazy/*.go", "**/internal/lua/*.go"]
          list-mode: strict
          allow: [$gostd]
        scripts:
          files: ["${base-path}/scripts/*.go"]
          list-mode: strict
          allow: [$gostd, github.com/oncekey/oncekey/internal/lua]
        internals:
          files: ["**/internal/attempt/*.go", "**/internal/machine/*.go", "**/internal/result/*.go", "**/internal/waiting/*.go", "!$test"]
          list-mode: strict
          allow: [$gostd, github.com/oncekey/oncekey/backend$, github.com/vmihailenco/msgpack/v5]
        engines:
          files: ["${base-path}/backend/*/*.go", "!**/backendtest/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/oncekey/oncekey/backend$
            - github.com/oncekey/oncekey/internal/attempt
            - github.com/oncekey/oncekey/internal/lazy
            - github.com/oncekey/oncekey/internal/lua
            - github.com/oncekey/oncekey/internal/machine
            - github.com/oncekey/oncekey/internal/waiting
            - github.com/oncekey/oncekey/scripts
            - github.com/go-zookeeper/zk
            - github.com/jackc/pgx/v5
            - github.com/redis/go-redis/v9
        root:
          files: ["${base-path}/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/oncekey/oncekey/backend$
            - github.com/oncekey/oncekey/internal/attempt
            - github.com/oncekey/oncekey/internal/result
            - github.com/klauspost/compress/zstd
        httpadapter:
          files: ["${base-path}/httpadapter/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/oncekey/oncekey$
            - github.com/oncekey/oncekey/internal/attempt
            - github.com/felixge/httpsnoop
            - github.com/go-json-experiment/json/jsontext
        metrics:
          files: ["${base-path}/metrics/*.go", "!$test"]
          list-mode: strict
          allow: [$gostd, github.com/oncekey/oncekey$, github.com/prometheus/client_golang]
