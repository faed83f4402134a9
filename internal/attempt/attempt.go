// Package attempt carries the running attempt in a context, for the packages
// that cooperate with Do without being part of its API.
package attempt

import (
	"context"
	"errors"
	"sync"

	"github.com/oncekey/oncekey/backend"
)

// Limits on a user's text, in bytes.
const (
	MaxKey   = 1024
	MaxScope = 4096
)

// Tx is a transaction that commits together with the completed record.
type Tx interface {
	// Commit applies the completion and commits, or else rolls back. It returns
	// backend.ErrStale if the key has another owner.
	Commit(ctx context.Context, complete backend.Update) error
	Rollback()
	// Abort frees the transaction's locks while the work may still be using it.
	Abort()
}

// Answer is what the work's result tells its caller, where that is known.
type Answer int8

// The answers.
const (
	Unsaid Answer = iota
	Success
	Refusal
)

// Info describes one run of the work.
type Info struct {
	Backend   backend.Backend
	Key       backend.Key
	Token     backend.Token
	Number    int
	MaxResult int // a larger result is not stored

	mu      sync.Mutex // guards the rest
	dropped bool
	answer  Answer
	ended   bool
	tx      Tx
}

// ContextKey is the key under which a context holds its *Info.
type ContextKey struct{}

// Detach returns a context for one call of Do. Its end stops the claim or a wait,
// but neither work that has started nor the recording of its outcome.
func Detach(ctx context.Context) context.Context { return &detached{ctx} }

type detached struct{ context.Context }

// Parent returns the context that the work's derives from.
func Parent(ctx context.Context) context.Context {
	if d, ok := ctx.(*detached); ok {
		return context.WithoutCancel(d.Context)
	}
	return ctx
}

// From returns the innermost attempt of ctx, or nil.
func From(ctx context.Context) *Info {
	a, _ := ctx.Value(ContextKey{}).(*Info)
	return a
}

// DropResult makes a done attempt complete with no stored result.
func (a *Info) DropResult() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.dropped = true
}

// Say records what the result tells its caller.
func (a *Info) Say(answer Answer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.answer = answer
}

// Answer returns what Say was told.
func (a *Info) Answer() Answer {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.answer
}

// Join returns the attempt's transaction, which the first call makes with
// create. That function must not block.
func (a *Info) Join(create func() Tx) (Tx, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return nil, errors.New("the attempt has ended")
	}
	if a.tx == nil {
		a.tx = create()
	}
	return a.tx, nil
}

// HasTx reports whether the work's effects wait for a commit.
func (a *Info) HasTx() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.tx != nil
}

// End refuses any later Join and returns what the work asked for.
func (a *Info) End() (tx Tx, dropped bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended = true
	return a.tx, a.dropped
}
