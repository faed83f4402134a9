package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend"
	"github.com/oncekey/oncekey/backend/goredis"
	"github.com/oncekey/oncekey/backend/memory"
)

const (
	passwordEnv = "ONCEKEY_STORE_PASSWORD"
	keysEnv     = "ONCEKEY_ENCRYPTION_KEYS"
)

// storeURL may hold a password, so no error quotes it.
type storeURL string

type purpose int

const (
	toOperate purpose = iota // on what exists
	toServe                  // creates what is missing
	toBench                  // in a sandbox, which closing removes
)

// engine is a backend, and what its client needs around it. A step may be nil.
type engine struct {
	backend.Backend
	prepare    func(context.Context) error
	check      func(context.Context) ([]goredis.Finding, error)
	remove     func(context.Context) error // the sandbox
	disconnect func()
}

// store is a connection that has answered once.
type store struct {
	*oncekey.Store
	engine engine
}

func (u storeURL) open(ctx context.Context, why purpose, o oncekey.Options) (_ *store, err error) {
	if why != toOperate {
		if o.EncryptionKeys, err = encryptionKeys(); err != nil {
			return nil, usage(err)
		}
	}
	s := &store{}
	if s.engine, err = u.engine(why); err != nil {
		return nil, usage(fmt.Errorf("--store: %w", err))
	}
	if s.Store, err = oncekey.New(s.engine.Backend, o); err != nil {
		return nil, usage(err)
	}
	ctx, cancel := context.WithTimeout(ctx, backend.Timeout)
	defer cancel()
	if s.engine.prepare != nil {
		err = s.engine.prepare(ctx)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within %v: %w", backend.Timeout, err)
	}
	if err != nil {
		s.engine.remove = nil
		_ = s.close()
		return nil, fmt.Errorf("the store can't be used: %w", err)
	}
	return s, nil
}

// probe reads a key, which is the one thing that every engine and every user may do.
func (s *store) probe(ctx context.Context) error {
	_, err := s.Inspect(ctx, "oncekey", "probe")
	return err
}

func (s *store) close() error {
	err := s.Close()
	if s.engine.remove != nil {
		err = errors.Join(err, s.engine.remove(context.Background()))
	}
	if s.engine.disconnect != nil {
		s.engine.disconnect()
	}
	return err
}

func (u storeURL) engine(why purpose) (engine, error) {
	sandbox := ""
	if why == toBench {
		sandbox = "bench_" + strings.ToLower(rand.Text()[:10])
	}
	scheme, rest, _ := strings.Cut(cmp.Or(strings.TrimSpace(string(u)), "memory"), "://")
	// Otherwise a part of such a password would be taken for the host or path, and printed.
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") || strings.Count(rest, "@") > 1 {
		return engine{}, errors.New("the URL is ambiguous: percent-encode each / ? # and @ in its password and parameters, or use " + passwordEnv)
	}
	switch scheme = strings.ToLower(scheme); scheme {
	case "memory":
		if why == toOperate {
			return engine{}, errors.New("this command needs a shared store, such as redis://localhost:6379; ONCEKEY_STORE may name it too")
		}
		return engine{Backend: memory.New()}, nil
	case "redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster":
		return redisEngine(scheme, rest, sandbox)
	case "postgres", "postgresql":
		return postgresEngine(rest, why, sandbox)
	case "zookeeper", "zk":
		return zooKeeperEngine(rest, why, sandbox)
	}
	return engine{}, errors.New("the URL must be memory, or start with redis://, rediss://, redis+sentinel://, redis+cluster://, postgres:// or zookeeper://")
}

func encryptionKeys() (keys [][]byte, err error) {
	for text := range strings.FieldsSeq(strings.ReplaceAll(os.Getenv(keysEnv), ",", " ")) {
		key, err := base64.StdEncoding.DecodeString(text)
		if err != nil || len(key) != 32 {
			return nil, fmt.Errorf("%s: key %d is not 32 bytes in base64; make one with: openssl rand -base64 32", keysEnv, len(keys)+1)
		}
		keys = append(keys, key)
	}
	return keys, nil
}
