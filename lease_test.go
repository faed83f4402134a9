package oncekey_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend"
	"github.com/oncekey/oncekey/backend/memory"
)

const lease = 15 * time.Second

var errDown = errors.New("the engine is down")

// flaky is an engine whose writes after a claim can be slow or fail.
type flaky struct {
	backend.Backend
	down  atomic.Bool
	delay time.Duration // of a claim's reply
}

func (b *flaky) Claim(ctx context.Context, c backend.Claim) (backend.Record, error) {
	defer time.Sleep(b.delay)
	return b.Backend.Claim(ctx, c)
}

func (b *flaky) Update(ctx context.Context, u backend.Update) error {
	if b.down.Load() {
		return errDown
	}
	return b.Backend.Update(ctx, u)
}

func (b *flaky) RenewLock(ctx context.Context, name backend.Digest, t backend.Token, d time.Duration) error {
	if b.down.Load() {
		return errDown
	}
	return b.Backend.RenewLock(ctx, name, t, d)
}

// inBubble runs a test in exact, simulated time, with a store on a flaky engine
// and another that reaches the same engine without fail.
func inBubble(t *testing.T, test func(t *testing.T, b *flaky, s, other *oncekey.Store)) {
	synctest.Test(t, func(t *testing.T) {
		b := &flaky{Backend: memory.New()}
		test(t, b, newStore(t, b, oncekey.Options{}), newStore(t, b.Backend, oncekey.Options{}))
	})
}

func TestLongWorkKeepsItsLeaseThroughAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, b *flaky, s, other *oncekey.Store) {
		short := request
		short.TTL = time.Second
		_, err := oncekey.Do(t.Context(), s, short, func(ctx context.Context) (int, error) {
			b.down.Store(true)
			time.Sleep(lease - time.Second)
			b.down.Store(false)
			for range 50 {
				time.Sleep(lease / 10)
				repeat(t, other, request, result{Attempt: 1}, oncekey.ErrInProgress)
			}
			return 1, ctx.Err()
		})
		is(t, err, nil)
		time.Sleep(time.Second - 1)
		repeat(t, other, request, replayed(1, 1), nil)
		time.Sleep(time.Nanosecond)
		repeat(t, other, request, ran(1), nil)
	})
}

func TestLeaseCountsFromSending(t *testing.T) {
	inBubble(t, func(t *testing.T, b *flaky, s, other *oncekey.Store) {
		b.delay = 4 * time.Second
		b.down.Store(true)
		start := time.Now()
		res, err := oncekey.Do(t.Context(), s, request, func(ctx context.Context) (int, error) {
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			<-child.Done()
			equal(t, time.Since(start), lease)
			is(t, context.Cause(child), oncekey.ErrLeaseLost)
			b.down.Store(false)
			return 1, nil
		})
		is(t, err, nil) // nobody took over
		equal(t, res, ran(1))
		repeat(t, other, request, replayed(1, 1), nil)
	})
}

func TestCompletionIsRetriedAfterStoreErr(t *testing.T) {
	inBubble(t, func(t *testing.T, b *flaky, s, other *oncekey.Store) {
		for key, bound := range map[string]time.Duration{"deadline": time.Second, "none": backend.Timeout} {
			ctx := t.Context()
			if key == "deadline" {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, bound)
				defer cancel()
			}
			b.down.Store(true)
			start := time.Now()
			res, err := oncekey.Do(ctx, s, oncekey.Request{Key: key}, returns(7, nil))
			is(t, err, nil)
			is(t, res.StoreErr, oncekey.ErrUnavailable)
			is(t, res.StoreErr, errDown)
			equal(t, res.Outcome, oncekey.OutcomeDone)
			equal(t, time.Since(start), bound)
			b.down.Store(false)
			repeat(t, other, oncekey.Request{Key: key, Wait: lease}, replayed(7, 1), nil)
		}
	})
}

// startWork returns once the work is running. It ends after d, or with its context.
func startWork(t *testing.T, s *oncekey.Store, d time.Duration) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := oncekey.Do(t.Context(), s, request, func(ctx context.Context) (int, error) {
			select {
			case <-time.After(d):
				return 7, nil
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		})
		done <- err
	}()
	synctest.Wait()
	return done
}

func TestWaitEndsOnTime(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *flaky, s, other *oncekey.Store) {
		const work = 40*time.Second + time.Millisecond
		start, waiting := time.Now(), request
		done := startWork(t, s, work)
		waiting.Wait = 20 * time.Second
		repeat(t, other, waiting, result{Attempt: 1}, oncekey.ErrInProgress)
		equal(t, time.Since(start), waiting.Wait)

		waiting.Wait = oncekey.Forever
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := oncekey.Do(ctx, other, waiting, attemptNumber)
		is(t, err, context.DeadlineExceeded)

		repeat(t, other, waiting, replayed(7, 1), nil)
		equal(t, time.Since(start), work)
		is(t, <-done, nil)
	})
}

func TestShutdownDrains(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *flaky, s, other *oncekey.Store) {
		start, waiting := time.Now(), request
		done := startWork(t, s, 3*lease)
		shutdown := make(chan error, 1)
		time.AfterFunc(time.Second, func() { shutdown <- s.Shutdown(t.Context()) })
		waiting.Wait = time.Hour
		repeat(t, s, waiting, result{Attempt: 1}, oncekey.ErrClosed)
		repeat(t, s, oncekey.Request{Key: "new"}, result{}, oncekey.ErrClosed)
		is(t, errors.Join(<-shutdown, <-done), nil)
		equal(t, time.Since(start), 3*lease)
		repeat(t, other, request, replayed(7, 1), nil)
	})
}

func TestShutdownInterruptsTheRest(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *flaky, s, other *oncekey.Store) {
		done := startWork(t, s, time.Hour)
		l, err := s.Lock(t.Context(), "name", oncekey.LockOptions{})
		is(t, err, nil)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		is(t, s.Shutdown(ctx), context.DeadlineExceeded)
		is(t, <-done, oncekey.ErrClosed)
		is(t, context.Cause(l.Context()), oncekey.ErrClosed)
		is(t, l.Unlock(), oncekey.ErrLeaseLost)
		is(t, s.Close(), nil)
		_, err = s.Inspect(t.Context(), "", "key")
		is(t, err, oncekey.ErrClosed)

		repeat(t, other, request, ran(2), nil)
		_, err = other.Lock(t.Context(), "name", oncekey.LockOptions{})
		is(t, err, nil)
	})
}

func TestWorkThatOutlivesCloseStillCompletes(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *flaky, s, other *oncekey.Store) {
		_, err := oncekey.Do(t.Context(), s, request, func(ctx context.Context) (int, error) {
			is(t, s.Close(), nil)
			is(t, context.Cause(ctx), oncekey.ErrLeaseLost)
			st, err := other.Inspect(t.Context(), request.Scope, request.Key)
			equal(t, st.State, oncekey.StateInterrupted)
			return 7, err
		})
		is(t, err, nil)
		repeat(t, other, request, replayed(7, 1), nil)
	})
}
