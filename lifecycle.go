package oncekey

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

const (
	closeGrace   = 2 * time.Second // how long Close waits for a silent engine
	closeWorkers = 256
)

// lifecycle knows what a store has under way, so that it can drain and stop it.
type lifecycle struct {
	ctx      context.Context // of background tasks; ends last
	cancel   context.CancelFunc
	refusing chan struct{} // closed in this order
	drained  chan struct{}
	closed   chan struct{}
	tasks    sync.WaitGroup
	leases   leaseSet
	unheard  atomic.Pointer[error] // why the engine missed a last word while the store stopped
	close    func() error

	mu          sync.Mutex // guards the rest, and the closing of the channels
	calls       int        // running calls and held locks
	stopped     bool       // background tasks have ended
	closeEngine func()
}

func (lc *lifecycle) start(closeEngine func()) {
	lc.ctx, lc.cancel = context.WithCancel(context.Background())
	lc.refusing, lc.drained, lc.closed = make(chan struct{}), make(chan struct{}), make(chan struct{})
	lc.closeEngine = closeEngine
	lc.close = sync.OnceValue(lc.stop)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// gate returns the channel whose closing refuses a call and ends its waits. Work
// that is being drained may still make the calls that it needs to finish.
func (lc *lifecycle) gate(ctx context.Context) <-chan struct{} {
	if l, ok := ctx.Value(lc).(*lease); ok && l.Err() == nil {
		return lc.closed
	}
	return lc.refusing
}

// enter admits a call, which must leave, unless its gate has been closed.
func (lc *lifecycle) enter(ctx context.Context, gate <-chan struct{}) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	lc.mu.Lock()
	defer lc.mu.Unlock()
	if isClosed(gate) {
		return ErrClosed
	}
	lc.calls++
	return nil
}

func (lc *lifecycle) leave() {
	lc.mu.Lock()
	lc.calls--
	lc.unlockAndAdvance()
}

// refuse returns a channel that is closed when nothing is under way.
func (lc *lifecycle) refuse() <-chan struct{} {
	lc.mu.Lock()
	if !isClosed(lc.refusing) {
		close(lc.refusing)
	}
	lc.unlockAndAdvance()
	return lc.drained
}

// unlockAndAdvance keeps the engine open until the last call has left, because
// work that outlives Close may still complete.
func (lc *lifecycle) unlockAndAdvance() {
	idle := lc.calls == 0 && isClosed(lc.refusing)
	if idle && !isClosed(lc.drained) {
		close(lc.drained)
	}
	last := idle && lc.stopped
	lc.mu.Unlock()
	if last {
		lc.closeEngine()
	}
}

// spawn runs a background task that Close waits for, unless the store is closed.
func (lc *lifecycle) spawn(task func()) bool {
	lc.mu.Lock()
	defer lc.mu.Unlock()
	if isClosed(lc.closed) {
		return false
	}
	lc.tasks.Go(task)
	return true
}

// owe delivers a last word in the background, as part of what Shutdown drains.
func (lc *lifecycle) owe(deliver func() error) {
	if lc.enter(context.Background(), lc.closed) != nil {
		return
	}
	if !lc.spawn(func() {
		defer lc.leave()
		if err := deliver(); !answered(err) && isClosed(lc.refusing) {
			lc.unheard.Store(&err)
		}
	}) {
		lc.leave()
	}
}

func (lc *lifecycle) stop() error {
	lc.refuse()
	lc.mu.Lock()
	close(lc.closed)
	lc.mu.Unlock()

	// Every context ends before the engine hears of any.
	var owed []*lease
	for _, l := range lc.leases.close() {
		if l.lose(errInterrupted) {
			owed = append(owed, l)
		}
	}
	grace := time.AfterFunc(closeGrace, lc.cancel)
	workers := min(len(owed), closeWorkers)
	for w := range workers {
		lc.tasks.Go(func() {
			for i := w; i < len(owed); i += workers {
				if err := owed[i].holder.surrender(lc.ctx); !answered(err) {
					lc.unheard.Store(&err)
				}
			}
		})
	}
	lc.tasks.Wait()
	grace.Stop()
	lc.cancel()

	lc.mu.Lock()
	lc.stopped = true
	lc.unlockAndAdvance()
	if err := lc.unheard.Load(); err != nil {
		return fmt.Errorf("%w: some leases are left to lapse: %w", ErrUnavailable, *err)
	}
	return nil
}
