package oncekey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/oncekey/oncekey/backend"
)

// LockOptions configures one acquisition. The zero value tries once, and holds
// until Unlock.
type LockOptions struct {
	// Wait is how long to wait for the lock before [ErrLocked]. 0 tries once.
	Wait time.Duration
	// TTL, if set, is how long the lock lasts; it is not renewed. With 0 the
	// store's lease is renewed until Unlock.
	TTL time.Duration
}

// Lock is a held lock. It is safe for concurrent use.
type Lock struct {
	hold      hold
	fence     int64
	unlock    sync.Once
	unlockErr error
}

// hold is a lock's context, and its side of the lease.
type hold struct {
	lease
	name    string
	request backend.LockRequest
}

// heldKey finds, in a context, the hold on a name.
type heldKey struct {
	store *Store
	name  string
}

// Lock acquires the lock with this name, which is 1 to 1,024 bytes of any text.
// ctx bounds the acquisition only. Locks are not reentrant: locking a name under
// its own lock's context fails at once with [ErrLocked].
func (s *Store) Lock(ctx context.Context, name string, o LockOptions) (*Lock, error) {
	if err := checkName("lock's name", name); err != nil {
		return nil, err
	}
	switch {
	case o.Wait < 0:
		return nil, fmt.Errorf("oncekey: LockOptions.Wait is %v; it must not be negative", o.Wait)
	case o.TTL != 0 && (o.TTL < time.Millisecond || o.TTL > longest):
		return nil, fmt.Errorf("oncekey: LockOptions.TTL is %v; it must be finite and at least 1ms, or 0 to hold until Unlock", o.TTL)
	}
	if outer, ok := ctx.Value(heldKey{s, name}).(*hold); ok && outer.Err() == nil {
		return nil, fmt.Errorf("%w by this context: locks are not reentrant", ErrLocked)
	}
	gate := s.life.gate(ctx)
	if err := s.life.enter(ctx, gate); err != nil {
		return nil, err
	}

	l := &Lock{}
	h := &l.hold
	h.store, h.holder, h.name = s, h, name
	h.request = backend.LockRequest{
		Name: digest(domainLock, "", name), Token: newToken(),
		Lease: cmp.Or(o.TTL, s.lease), Wait: o.Wait, Stop: gate,
	}
	start := time.Now()
	err := l.acquire(ctx, o.TTL)
	if s.observe != nil {
		e := h.event(EventLock, err)
		e.Duration = time.Since(start)
		s.emit(e)
	}
	if err != nil {
		s.life.leave()
		return nil, err
	}
	return l, nil
}

func (l *Lock) acquire(ctx context.Context, fixed time.Duration) error {
	h, s := &l.hold, l.hold.store
	grant, err := s.backend.Lock(ctx, h.request)
	for late := 1; err == nil && time.Since(grant.Sent) >= grant.Valid; late++ {
		if late == maxLateGrants {
			err = errLateGrant
			break
		}
		// The request holds the lock or nobody does, so it needn't queue again.
		again := h.request
		again.Wait = 0
		if grant, err = s.backend.Lock(ctx, again); errors.Is(err, backend.ErrBusy) {
			err = errLateGrant
		}
	}

	busy := errors.Is(err, backend.ErrBusy)
	unanswered := err != nil && !busy
	switch {
	case busy && h.request.Wait == 0:
		return ErrLocked
	case unanswered:
		err = unavailable(ctx, err)
	case ctx.Err() != nil:
		err = fmt.Errorf("oncekey: waiting for the lock: %w", ctx.Err())
	case busy && isClosed(h.request.Stop):
		err = ErrClosed
	case busy:
		err = ErrLocked
	default:
		l.fence, h.valid = grant.Fence, grant.Valid
		if fixed > 0 {
			h.limit = grant.Sent.Add(fixed)
		}
		if h.start(context.WithoutCancel(ctx), grant.Sent) {
			return nil
		}
		err = ErrClosed
	}
	s.withdraw(ctx, h, unanswered, err, h.surrender)
	return err
}

// Context ends when the lock is unlocked, or with the cause [ErrLeaseLost] when
// it is lost or its TTL runs out. It has the values of the acquisition's context.
func (l *Lock) Context() context.Context { return &l.hold }

// Fence is greater than that of every earlier holder of the name. A lease can't
// stop a paused process, so the protected resource should refuse a write whose
// fence is lower than one it has seen.
func (l *Lock) Fence() int64 { return l.fence }

// Unlock ends the lock's context and then frees the lock. It returns
// [ErrLeaseLost] if the lock had been lost, and [ErrUnavailable] if the engine
// could not be told, in which case the lock lapses. A second call returns what
// the first did, and a nil Lock returns nil.
func (l *Lock) Unlock() error {
	if l == nil {
		return nil
	}
	l.unlock.Do(func() { l.unlockErr = l.hold.release() })
	return l.unlockErr
}

func (h *hold) release() error {
	if lost := h.finish(); lost != nil {
		return lost
	}
	defer h.store.life.leave()
	h.stop(nil)
	switch resent, err := h.store.deliver(h.Context, backend.Timeout, h, h.surrender); {
	case !answered(err):
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	case err != nil && !resent:
		h.store.emit(h.event(EventLeaseLost, ErrLeaseLost))
		return ErrLeaseLost
	}
	return nil
}

func (h *hold) Value(key any) any {
	if key == (heldKey{h.store, h.name}) {
		return h
	}
	return h.lease.Value(key)
}

func (h *hold) renew(ctx context.Context) error {
	lease := h.request.Lease
	if !h.limit.IsZero() {
		lease = max(time.Until(h.limit), time.Millisecond)
	}
	return h.store.backend.RenewLock(ctx, h.request.Name, h.request.Token, lease)
}

func (h *hold) surrender(ctx context.Context) error {
	return h.store.backend.Unlock(ctx, h.request.Name, h.request.Token)
}

// lost cleans up, since Unlock may never be called.
func (h *hold) lost(cause error) {
	s := h.store
	defer s.life.leave()
	if h.limit.IsZero() || time.Now().Before(h.limit) {
		s.emit(h.event(EventLeaseLost, cause))
	}
	// The engine may still have the lock, or a node that stands for it.
	if !errors.Is(cause, ErrClosed) {
		s.withdrawLater(h.surrender)
	}
}

func (h *hold) event(kind EventKind, err error) Event {
	return Event{Kind: kind, Key: h.name, Lock: true, Err: err}
}
