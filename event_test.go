package oncekey_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend/memory"
)

func TestEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var seen []string
		var log strings.Builder
		b := &flaky{Backend: memory.New()}
		s := newStore(t, b, oncekey.Options{MaxResultBytes: 20, Logger: slog.New(slog.NewTextHandler(&log, nil)), Observe: func(e oncekey.Event) {
			mu.Lock()
			defer mu.Unlock()
			text := string(e.Kind)
			if e.Outcome != oncekey.OutcomeNotRun {
				text += "/" + e.Outcome.String()
			}
			if e.Duration > 0 {
				text += "/" + e.Duration.String()
			}
			seen = append(seen, text)
		}})
		expect := func(want string) {
			t.Helper()
			synctest.Wait()
			mu.Lock()
			defer mu.Unlock()
			equal(t, strings.Join(slices.Compact(seen), " "), want)
			seen = nil
		}
		do := func(key string, work func(context.Context) (int, error)) {
			_, _ = oncekey.Do(t.Context(), s, oncekey.Request{Scope: "private", Key: key}, work)
		}

		do("a", returns(0, oncekey.NoEffect(errWork)))
		do("a", returns(0, errWork))
		do("a", attemptNumber)
		do("a", attemptNumber)
		expect("run/no_effect run/unknown run/done replay/done")

		done, waiting := startWork(t, s, time.Minute), request
		waiting.Wait = time.Second
		repeat(t, s, waiting, result{Attempt: 1}, oncekey.ErrInProgress)
		is(t, <-done, nil)
		expect("wait/1s refusal run/done/1m0s")

		_, _ = oncekey.Do(t.Context(), s, oncekey.Request{Scope: "private", Key: "large\n"}, func(context.Context) (string, error) {
			return strings.Repeat("private", 9), nil
		})
		expect("result_dropped run/done")

		b.down.Store(true)
		l, _ := s.Lock(t.Context(), "name", oncekey.LockOptions{})
		<-l.Context().Done()
		expect("lock renewal_failed lease_lost")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, _ = oncekey.Do(ctx, s, oncekey.Request{Key: "b"}, attemptNumber)
		expect("engine_error store_failed run/done")

		if text := log.String(); strings.Count(text, "\n") != 3 || strings.Contains(text, "private") {
			t.Errorf("want three lines with no scope or result, got:\n%s", text)
		}
	})
}
