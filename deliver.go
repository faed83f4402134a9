package oncekey

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/oncekey/oncekey/backend"
)

const (
	// minPatience is how long even a caller past its deadline waits for its last word to arrive.
	minPatience = 500 * time.Millisecond
	// maxWithdrawals bounds the background releases of claims that failed, which
	// an outage makes at the rate of requests. The rest are left to lapse.
	maxWithdrawals = 1024

	firstPause = 10 * time.Millisecond
	maxPause   = 500 * time.Millisecond
)

// lastWord is the command that ends an ownership. It is safe to send again.
type lastWord func(ctx context.Context) error

// answered reports whether the engine gave a verdict, for or against.
func answered(err error) bool { return err == nil || errors.Is(err, backend.ErrStale) }

// patience is how long the caller with this context waits for deliver.
func patience(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(max(time.Until(deadline), minPatience), backend.Timeout)
	}
	return backend.Timeout
}

// deliver sends a last word, which the caller can't cancel. If the engine
// hasn't answered within wait, it returns the failure and goes on in the
// background. It also reports whether an earlier try may have taken effect.
func (s *Store) deliver(ctx context.Context, wait time.Duration, h holder, send lastWord) (resent bool, err error) {
	ctx = context.WithoutCancel(ctx)
	deadline := time.Now().Add(wait)
	// The engine has this bound built in, and is faster with a context that can't end.
	if wait == backend.Timeout {
		if err = send(ctx); answered(err) {
			return false, err
		}
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if resent, err = s.retry(ctx, send, err); !answered(err) {
		s.emit(h.event(EventEngineError, err))
		failure := err
		s.life.owe(func() error { return s.persist(send, failure) })
	}
	return resent, err
}

// persist retries for one lease, after which the engine has moved on by itself.
func (s *Store) persist(send lastWord, failure error) error {
	ctx, cancel := context.WithTimeout(s.life.ctx, max(s.lease, backend.Timeout))
	defer cancel()
	_, err := s.retry(ctx, send, failure)
	return err
}

// retry sends until the engine answers or ctx ends, and once more when the store
// closes. failure is that of an earlier try, or nil.
func (s *Store) retry(ctx context.Context, send lastWord, failure error) (resent bool, err error) {
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		if failure != nil {
			select {
			case <-time.After(pause/2 + rand.N(pause/2)):
			case <-s.life.closed:
			case <-ctx.Done():
				return true, failure
			}
		}
		last := isClosed(s.life.closed)
		if err = send(ctx); answered(err) || last {
			return failure != nil, err
		}
		if failure == nil || ctx.Err() == nil {
			failure = err
		}
	}
}

// withdraw undoes a claim or lock request that may have been granted although
// nobody will use it. The caller waits for that only if the engine has answered.
func (s *Store) withdraw(ctx context.Context, h holder, unanswered bool, why error, send lastWord) {
	if errors.Is(why, ErrUnavailable) {
		s.emit(h.event(EventEngineError, why))
	}
	if !unanswered || !s.withdrawLater(send) {
		_, _ = s.deliver(ctx, minPatience, h, send)
	}
}

// withdrawLater reports false if the store is closed.
func (s *Store) withdrawLater(send lastWord) bool {
	if s.withdrawals.Add(1) > maxWithdrawals {
		s.withdrawals.Add(-1)
		return true
	}
	return s.life.spawn(func() {
		defer s.withdrawals.Add(-1)
		_ = s.persist(send, nil)
	})
}
