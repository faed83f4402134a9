package goredis

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/oncekey/oncekey/backend"
)

var errSilent = fmt.Errorf("goredis: Redis did not answer within %v", backend.Timeout)

// The states of a call. Its caller and its sender race to move it on.
const (
	queued int32 = iota
	sent
	answered
	abandoned
)

// call is one operation on one key. Arguments and replies are go-redis's untyped values.
type call struct {
	script  scriptID
	key     string
	args    [4]any
	width   int   // of args
	counter uint8 // a lock's fence counter
	bulky   bool
	// undo takes back a grant that nobody is left to receive. The store's own
	// release may have overtaken it on another connection.
	undo func() *call

	state atomic.Int32
	done  chan struct{} // nil if nobody waits on it

	// The sender's, until the state is answered.
	reply  any
	err    error
	resent bool
}

func newCall(script scriptID, key string, args ...any) *call {
	c := &call{script: script, key: key}
	c.width = copy(c.args[:], args)
	return c
}

func (c *call) unexpected() error {
	return fmt.Errorf("goredis: %s.lua gave an unexpected reply of type %T", scriptNames[c.script], c.reply)
}

// do sends c, alone or in a batch. Unless it returns nil, c must not be read.
func (b *Backend) do(ctx context.Context, c *call) error {
	l := b.nodeFor(ctx, c.key).laneFor(c)
	// go-redis can't interrupt a read, so a caller who may leave can't do its own.
	if b.inline && ctx.Done() == nil && l.sendAlone(ctx, c) {
		return c.err
	}

	c.done = make(chan struct{})
	timeout := b.timeouts.next().Done()
	select {
	case l.queue <- c:
	default:
		select {
		case l.queue <- c:
		case <-ctx.Done():
			return ctx.Err()
		case <-timeout:
			return errSilent
		}
	}
	l.dispatch()

	var err error
	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		err = ctx.Err()
	case <-timeout:
		err = errSilent
	}
	if c.state.Swap(abandoned) == answered {
		return c.err
	}
	return err
}

func (b *Backend) integer(ctx context.Context, c *call) (int64, error) {
	if err := b.do(ctx, c); err != nil {
		return 0, err
	}
	n, ok := c.reply.(int64)
	if !ok {
		return 0, c.unexpected()
	}
	return n, nil
}

// apply runs a script that answers 1 for done and 0 for stale.
func (b *Backend) apply(ctx context.Context, c *call) error {
	n, err := b.integer(ctx, c)
	if err == nil && n == 0 {
		return backend.ErrStale
	}
	return err
}
