package goredis

import (
	"context"
	"sync"
	"time"
)

const (
	bulkyData = 32 << 10 // a larger result travels alone

	// stallAfter is how long queued calls wait behind silent round trips before
	// another connection is tried, up to extraSenders of them.
	stallAfter   = 50 * time.Millisecond
	extraSenders = 4
)

// node has the queues of one server. Each lane makes round trips of its own, so
// that a renewal queues behind nothing, and nothing behind a large completion.
type node struct {
	common, renewals, bulky lane
}

func newNode(b *Backend) *node {
	return &node{
		common:   lane{backend: b, queue: make(chan *call, 4096), maxBatch: 256, maxSenders: 2},
		renewals: lane{backend: b, queue: make(chan *call, 1024), maxBatch: 256, maxSenders: 1},
		bulky:    lane{backend: b, queue: make(chan *call, 16), maxBatch: 1, maxSenders: 2},
	}
}

func (n *node) laneFor(c *call) *lane {
	switch {
	case c.script == renewScript || c.script == renewLockScript:
		return &n.renewals
	case c.bulky:
		return &n.bulky
	}
	return &n.common
}

// lane gathers the calls that arrive during a round trip into the next one.
// Nothing waits for a batch to fill, and an idle lane has no goroutine.
type lane struct {
	backend    *Backend
	queue      chan *call
	maxBatch   int
	maxSenders int

	mu       sync.Mutex // guards the rest
	senders  int
	batches  int // taken so far
	watchdog *time.Timer
}

// sendAlone sends c on the caller's goroutine, if the lane is idle.
func (l *lane) sendAlone(ctx context.Context, c *call) bool {
	l.mu.Lock()
	if l.senders > 0 {
		l.mu.Unlock()
		return false
	}
	l.senders++
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.senders--
		l.startSender(l.maxSenders)
	}()
	l.backend.exchange(withValues{l.backend.timeouts.next(), ctx}, []*call{c})
	return true
}

// dispatch sees to it that the queue is sent.
func (l *lane) dispatch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.startSender(l.maxSenders) && l.watchdog == nil {
		l.watch()
	}
}

func (l *lane) startSender(limit int) bool {
	if l.senders >= limit || len(l.queue) == 0 {
		return false
	}
	l.senders++
	l.backend.senders.Add(1)
	go l.send()
	return true
}

func (l *lane) watch() {
	seen := l.batches
	l.watchdog = time.AfterFunc(stallAfter, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.watchdog = nil; len(l.queue) == 0 {
			return
		}
		if l.batches == seen {
			l.startSender(l.maxSenders + extraSenders)
		}
		l.watch()
	})
}

func (l *lane) send() {
	defer l.backend.senders.Add(-1)
	var batch []*call
	for {
		if batch = l.take(batch[:0]); len(batch) == 0 {
			return
		}
		l.backend.exchange(l.backend.timeouts.next(), batch)
		for _, c := range batch {
			l.answer(c)
		}
		clear(batch)
	}
}

// take fills batch from the queue. If it stays empty, the sender has retired.
func (l *lane) take(batch []*call) []*call {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(batch) < l.maxBatch && len(l.queue) > 0 {
		if c := <-l.queue; c.state.CompareAndSwap(queued, sent) {
			batch = append(batch, c)
		}
	}
	if len(batch) > 0 {
		l.batches++
	} else if l.senders--; l.senders == 0 && l.watchdog != nil && l.watchdog.Stop() {
		l.watchdog = nil
	}
	return batch
}

func (l *lane) answer(c *call) {
	switch {
	case c.state.Swap(answered) != abandoned:
		if c.done != nil {
			close(c.done)
		}
	case c.undo != nil:
		select {
		case l.queue <- c.undo():
		default: // the lease will lapse
		}
	}
}
