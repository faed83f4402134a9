package goredis

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/oncekey/oncekey/backend"
)

// timeouts shares one timer among the calls of a moment. A timer for each would
// wake an idle thread, which costs a lone caller more than Redis does.
type timeouts struct{ current atomic.Pointer[timeout] }

type timeout struct {
	context.Context
	cancel context.CancelFunc // never needed: the context ends by itself
	made   time.Time
}

// next returns a context that ends after backend.Timeout, or up to a fiftieth sooner.
func (ts *timeouts) next() context.Context {
	t := ts.current.Load()
	if t == nil || time.Since(t.made) > backend.Timeout/50 {
		t = &timeout{made: time.Now()}
		t.Context, t.cancel = context.WithTimeout(context.Background(), backend.Timeout)
		ts.current.Store(t)
	}
	return t
}

// withValues shows a caller's values, such as its trace, to the client's hooks.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any { return c.values.Value(key) }
