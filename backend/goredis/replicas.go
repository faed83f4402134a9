package goredis

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	confirmWithin = time.Second
	maxRedirects  = 3
)

// counts reports whether a caller acts on the script's reply. If a failover
// loses any of the others, a lease merely runs to its end.
func (id scriptID) counts() bool {
	return id != unlockScript && id != releaseScript && id != waitScript && id != getScript
}

type route struct {
	server redis.UniversalClient
	asking bool // the slot is on its way to this server
}

// confirmedTrip sends commands with a WAIT behind them, which must be on the same
// connection. A cluster client can't do that, so its redirects are followed here.
func (b *Backend) confirmedTrip(ctx context.Context, commands []*command) {
	routes := map[route][]*command{}
	for _, c := range commands {
		if master, err := b.masterOf(ctx, c.calls[0].key); err != nil {
			c.cmd.SetErr(err)
		} else {
			routes[route{server: master}] = append(routes[route{server: master}], c)
		}
	}
	for hop := 0; hop <= maxRedirects && len(routes) > 0; hop++ {
		redirected := map[route][]*command{}
		for r, commands := range routes {
			b.sendAndWait(ctx, r, commands)
			for _, c := range commands {
				if next, ok := b.redirect(ctx, c.cmd.Err()); ok {
					redirected[next] = append(redirected[next], c)
				}
			}
		}
		routes = redirected
	}
}

func (b *Backend) sendAndWait(ctx context.Context, r route, commands []*command) {
	within := confirmWithin
	if c, ok := r.server.(*redis.Client); ok && c.Options().ReadTimeout > 0 {
		within = min(within, c.Options().ReadTimeout/2)
	}
	pipe := r.server.Pipeline()
	for _, c := range commands {
		if r.asking {
			pipe.Do(ctx, "asking")
		}
		c.cmd.SetErr(nil)
		_ = pipe.Process(ctx, c.cmd) // only queues it
	}
	wait := pipe.Do(ctx, "wait", b.replicas, millis(within))
	execute(ctx, pipe, commands)

	var failure error
	if n, err := wait.Int(); err != nil {
		failure = fmt.Errorf("goredis: waiting for replicas: %w", err)
	} else if n < b.replicas {
		failure = fmt.Errorf("goredis: %d of %d replicas confirmed within %v", n, b.replicas, within)
	}
	for _, c := range commands {
		if failure != nil && c.cmd.Err() == nil && c.calls[0].script.counts() {
			c.cmd.SetErr(failure)
		}
	}
}

// redirect returns where a cluster wants a failed command sent, if the client knows that node.
func (b *Backend) redirect(ctx context.Context, err error) (route, bool) {
	c, ok := b.client.(cluster)
	if !ok || err == nil {
		return route{}, false
	}
	addr, asking := redis.IsAskError(err)
	if !asking {
		c.ReloadState(ctx) // in the background; the master may have changed or died
		if addr, ok = redis.IsMovedError(err); !ok {
			return route{}, false
		}
	}
	var found atomic.Pointer[redis.Client]
	_ = c.ForEachShard(ctx, func(_ context.Context, shard *redis.Client) error {
		if shard.Options().Addr == addr {
			found.Store(shard)
		}
		return nil
	})
	return route{found.Load(), asking}, found.Load() != nil
}

func (b *Backend) masterOf(ctx context.Context, key string) (redis.UniversalClient, error) {
	switch c := b.client.(type) {
	case cluster:
		return c.MasterForKey(ctx, key)
	case ring:
		return c.GetShardClientForKey(key)
	}
	return b.client, nil
}
