package oncekey

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/oncekey/oncekey/backend"
)

const (
	maxRenewPause = 250 * time.Millisecond
	// maxLateGrants is how often a grant is asked for again when it arrives already expired.
	maxLateGrants = 3
)

// holder is what a lease is held for: a run of the work, or a lock.
type holder interface {
	renew(ctx context.Context) error
	// surrender tells the engine that Close has ended the lease.
	surrender(ctx context.Context) error
	// lost is called at most once, when the lease ends against the holder's will.
	lost(cause error)
	event(kind EventKind, err error) Event
}

// lease is a context that ends when the engine can no longer be trusted to keep
// others out. It has no goroutine, and one timer unless it ends young.
type lease struct {
	context.Context
	cancel context.CancelCauseFunc
	store  *Store
	holder holder
	valid  time.Duration // from the sending of a grant or renewal
	limit  time.Time     // a fixed end; zero if there is none

	mu        sync.Mutex // guards the rest
	end       time.Time
	timer     *time.Timer // nil until it is armed
	firstTick time.Time
	finishing bool  // the holder is sending its last word
	over      bool  // the timer has stopped for good
	cause     error // why it was lost
}

// start reports false if the store has closed.
func (l *lease) start(parent context.Context, sent time.Time) bool {
	l.Context, l.cancel = context.WithCancelCause(parent)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.store.life.leases.add(l) {
		l.cancel(errInterrupted)
		return false
	}
	if l.firstTick = l.extend(sent); time.Until(l.firstTick) < 2*armEvery {
		l.timer = time.AfterFunc(time.Until(l.firstTick), l.tick)
	}
	return true
}

func (l *lease) arm() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.over && l.timer == nil {
		l.timer = time.AfterFunc(time.Until(l.firstTick), l.tick)
	}
}

// extend returns the time of the next tick.
func (l *lease) extend(sent time.Time) time.Time {
	l.end = sent.Add(l.valid)
	if !l.limit.IsZero() && !l.end.Before(l.limit) {
		l.end = l.limit
		return l.end
	}
	return sent.Add(l.valid / 3)
}

// Err looks at the clock, because a process that wakes from a pause can get here
// before its overdue timer fires.
func (l *lease) Err() error {
	l.expire()
	return l.Context.Err()
}

func (l *lease) Done() <-chan struct{} {
	l.expire()
	return l.Context.Done()
}

// Value lets the store find a lease of its own in a context.
func (l *lease) Value(key any) any {
	if key == &l.store.life {
		return l
	}
	return l.Context.Value(key)
}

// expire ends the lease if its time is up, and else returns the time left.
func (l *lease) expire() time.Duration {
	l.mu.Lock()
	left, over := time.Until(l.end), l.over
	l.mu.Unlock()
	if over {
		return 0
	}
	if left <= 0 {
		l.lose(ErrLeaseLost)
	}
	return left
}

func (l *lease) tick() {
	if l.expire() <= 0 {
		return
	}
	// Armed first, so that the lease ends on time whatever becomes of the renewal.
	l.reschedule(func() time.Duration { return time.Until(l.end) })
	l.store.renewals.add(l)
}

func (l *lease) reschedule(next func() time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.over {
		l.timer.Reset(next())
	}
}

func (l *lease) renew() {
	left := l.expire()
	if left <= 0 {
		return
	}
	// A lost reply must leave time for another try.
	ctx, cancel := context.WithTimeout(l.store.life.ctx, min(left, l.valid/3))
	defer cancel()
	sent := time.Now()
	switch err := l.holder.renew(ctx); {
	case errors.Is(err, backend.ErrStale):
		l.lose(ErrLeaseLost)
	case l.expire() <= 0:
	case err == nil:
		l.reschedule(func() time.Duration { return time.Until(l.extend(sent)) })
	default:
		l.store.emit(l.holder.event(EventRenewalFailed, err))
		l.reschedule(func() time.Duration { return min(l.valid/20, maxRenewPause, time.Until(l.end)) })
	}
}

// lose ends the lease, and reports whether that took it from a holder still at work.
func (l *lease) lose(cause error) bool {
	ended, finishing := l.stop(cause)
	if ended && !finishing {
		l.holder.lost(cause)
	}
	return ended && !finishing
}

// stop ends the context and the renewals. The cause is nil if the holder is done.
func (l *lease) stop(cause error) (ended, finishing bool) {
	l.mu.Lock()
	ended, finishing = !l.over, l.finishing
	if ended {
		l.over, l.cause = true, cause
		if l.timer != nil {
			l.timer.Stop()
		}
		// Under the mutex, so that whoever sees over also sees the context ended.
		l.cancel(cause)
	}
	l.mu.Unlock()
	if ended {
		l.store.life.leases.remove(l)
	}
	return ended, finishing
}

// finish hands the last word to the holder, and returns the cause if the lease
// was lost before. Renewals go on until stop.
func (l *lease) finish() error {
	l.expire()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.finishing = true
	return l.cause
}
